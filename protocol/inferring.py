"""What is said when inference falls short, in the client or in the daemon."""

from intentcage.protocol.words import printable


def warning(what: str, theirs: object) -> str:
    return f"{what}: {printable(str(theirs)[:300])}"


def warn(*warnings: str) -> None:
    for each in warnings:
        import logging  # most commands have no warning, and start faster without it

        logging.getLogger("intentcage.infer").warning("intentcage: %s", printable(each))
