"""Putting a fake in a library's place. Nothing is put back, so only a child process may do it."""


def patch(owner: object, **replacements: object) -> None:
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)


def do_nothing(*arguments: object, **keywords: object) -> None:
    pass
