"""Getting a board to run an image: greeting it, and resetting or loading it only when it must be."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from regression.core.errors import DeviceError
from regression.targets.boards.errors import BoardDeadError, ServerError, TransportError
from regression.targets.boards.image import Image
from regression.targets.boards.link import Link
from regression.targets.boards.microcontroller import Microcontroller
from regression.targets.boards.protocol import Channel
from regression.targets.boards.session import AgentSession

# None leaves the board as it is.
_Remedy = Callable[[Image], None] | None


@contextlib.contextmanager
def started(
    chip: Microcontroller[Any], image: Image, model: bytes = b"", *, sequence: bool = False
) -> Iterator[AgentSession]:
    """A session with `image`, in which no earlier run has left another `model` or a `sequence`'s state."""
    with chip.link() as link, contextlib.closing(link):
        for remedy in (None, *_remedies(link)):
            if remedy:
                with contextlib.suppress(BoardDeadError):
                    _first_answer(chip, link, image, [remedy])
            session = _holding(chip, link, image)
            if session.is_fresh(model, sequence=sequence):
                yield session
                return
        raise DeviceError(
            f"{chip.device.url} still has the model or the state of an earlier run, and did not restart. "
            f"{link.if_not_restarted}"
        )


def revive(chip: Microcontroller[Any], image: Image) -> None:
    """Reset a board that hung, and load it if that is not enough."""
    with chip.link() as link, contextlib.closing(link):
        _first_answer(chip, link, image, _remedies(link))


def held_build(chip: Microcontroller[Any]) -> bytes:
    """The id of the image that the board runs. Nothing is loaded or reset."""
    with chip.link() as link, contextlib.closing(link):
        return _greet(chip, link, restarted=False)[1]


def _remedies(link: Link) -> list[_Remedy]:
    return [link.reset, link.load] if link.can_load else [link.reset]


def _holding(chip: Microcontroller[Any], link: Link, image: Image) -> AgentSession:
    """A board that keeps its image between runs is loaded only if it lacks some of this one."""
    starts_by_loading = link.can_load and (chip.device.emulator or link.always_loads)
    keeps_image = not starts_by_loading

    def staleness(session: AgentSession, held: bytes) -> str | None:
        if held != image.build_id:
            return f"build {held.hex()}, not {image.build_id.hex()}"
        if keeps_image and (part := session.differing_part()):
            return f"its section {part} is not that of build {held.hex()}"
        return None

    if keeps_image:
        channel, held = _first_answer(chip, link, image, [None, *_remedies(link)])
        session = AgentSession(chip, channel, image)
        if not (stale := staleness(session, held)):
            return session
        link.close()
    if link.can_load:
        # From here on, whatever goes wrong is this image's doing, and says nothing of the board.
        link.load(image)
        link.open(link.answer_seconds)
        session = AgentSession(chip, Channel(link), image)
        if not (stale := staleness(session, session.await_start())):
            return session
    by_hand = "" if link.can_load else f"Flash {image.elf}. "
    raise DeviceError(f"{chip.device.url} holds a stale image: {stale}. {by_hand}{link.if_stale}")


def _first_answer(
    chip: Microcontroller[Any], link: Link, image: Image, remedies: Sequence[_Remedy]
) -> tuple[Channel, bytes]:
    """Greet the board after each remedy in turn, until it answers."""
    causes = []
    for remedy in remedies:
        try:
            link.close()
            if remedy:
                remedy(image)
            return _greet(chip, link, restarted=remedy is not None)
        except (TransportError, ServerError):
            raise  # The way to the board is lost, which says nothing about the board.
        except DeviceError as error:
            causes.append(str(error))
    if not link.can_load:
        causes.append(f"If the board has no firmware yet, flash {image.elf}.")
    raise BoardDeadError("\n".join(dict.fromkeys(causes)))


def _greet(chip: Microcontroller[Any], link: Link, *, restarted: bool) -> tuple[Channel, bytes]:
    """Opens the link, and gives a channel over it with the id of the image that answers."""
    link.open(link.answer_seconds if restarted else 0)
    channel = Channel(link)
    with contextlib.suppress(EOFError):
        if (held := channel.identify(link.answer_seconds)) is not None:
            return channel, held
    raise BoardDeadError(
        f"{chip.device.url} did not answer within {link.answer_seconds:g} s. "
        f"{link.if_silent}{channel.noise()}"
    )
