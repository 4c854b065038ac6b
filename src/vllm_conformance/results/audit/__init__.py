"""What the views say about an audit of saved rollouts."""
