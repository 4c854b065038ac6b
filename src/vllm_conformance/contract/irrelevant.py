"""The mark that tells "does not concern this server" from "could not be checked"."""


class Irrelevant(str):
    """A reason why there is nothing to check: the model, release, frontend or flags leave the feature out.

    It goes wherever a reason goes, so a feature that is absent for lack of another has that one's mark. Any other
    reason leaves a question open. So use it only where the server shows that it lacks the feature, and never where the
    run lacks an option or a way to look: a pass must not seem to cover more than it does.
    """


def irrelevant_if(certain: object, reason: str) -> str:
    return Irrelevant(reason) if certain else reason
