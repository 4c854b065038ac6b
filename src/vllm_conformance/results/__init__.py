"""The run folder, the verdict, and the views of a report."""
