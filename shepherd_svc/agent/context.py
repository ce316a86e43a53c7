"""Gets one reply out of a model, with the conversation made to fit its window."""

from collections.abc import Callable

from msgspec import structs

from shepherd_svc.agent.attachments import without_media
from shepherd_svc.agent.eviction import Kept, made_to_fit, shortened, size
from shepherd_svc.agent.history import History
from shepherd_svc.agent.model import Model, OnWords
from shepherd_svc.backends.tokens import estimate_tokens
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.chat.events import Reply
from shepherd_svc.chat.messages import Message, Text
from shepherd_svc.chat.prompt import Prompt
from shepherd_svc.metering.records import Entry
from shepherd_svc.tools.tool import USUAL_RESULT_TOKENS
from shepherd_svc.tools.toolbox import Toolbox
from shepherd_svc.wire.overflow import numbers_in

_MOST_RETRIES = 6
# Below this, no window is worth a request to find out.
_FITS_ANYWHERE = 200
_LEAST_PAGE = 100
_EVICTED = "[Earlier messages of this conversation no longer fit here.{}]"


class Context:
    def __init__(
        self,
        model: Model,
        opening: Prompt,
        toolbox: Toolbox,
        history: History,
        notify: Callable[[str], None],
    ) -> None:
        self._model = model
        self._opening = structs.replace(opening, tools=toolbox.declared())
        self._toolbox = toolbox
        self._history = history
        self._notify = notify
        self._can_open = bool(toolbox.memory) and "open_memory" in toolbox.tools
        way = " Find them with search_memory." if "search_memory" in toolbox.tools else ""
        self._evicted = Message("user", [Text(_EVICTED.format(way))])
        self._window = model.known_window()
        history.gauge = history.gauge.for_opening(model.name, estimate_tokens(self._opening))

    async def reply(self, on_words: OnWords, on_entry: Callable[[Entry], None]) -> Reply:
        """If there is none, nothing has been evicted."""
        history = self._history
        await self._shorten_new_messages()
        before = history.kept.copy(), history.has_evicted, history.gauge
        try:
            reply = await self._ask_until_it_fits(on_words, on_entry)
        except BaseException:
            history.kept, history.has_evicted, history.gauge = before
            raise
        if not reply.finish.usage.estimated:
            history.gauge = history.gauge.corrected(size(history.kept), reply.finish.usage.input)
        if len(history.kept) < len(before[0]):
            await history.settle()
        if self._opening.tool_choice and self._opening.tool_choice.mode == "required":
            self._opening.tool_choice = None  # the demand has been met
        return reply

    def result_tokens(self) -> int:
        """How much a tool can give now, and be shown whole."""
        most = self._limits()[0]
        return max(min(most, (self._room() or 10**9) // 3), _LEAST_PAGE)

    async def _ask_until_it_fits(
        self, on_words: OnWords, on_entry: Callable[[Entry], None]
    ) -> Reply:
        history, blinded = self._history, False
        await self._fit(self._room())
        for retries_left in range(_MOST_RETRIES, -1, -1):
            lead = [*self._opening.messages, *[self._evicted] * history.has_evicted]
            messages = lead + [each.shown for each in history.kept]
            prompt = structs.replace(self._opening, messages=messages)
            tokens = history.gauge.opening + size(history.kept)
            try:
                reply = await self._model.reply(prompt, tokens, history.earlier, on_words, on_entry)
                break
            except ChatError as error:
                if not retries_left or error.after_output:
                    raise
                if error.fault is Fault.BAD_REQUEST and self._hide_media():
                    blinded = True
                elif not (error.fault is Fault.OVERFLOW and await self._shrink(error)):
                    raise
        if blinded:
            self._notify("This model is not shown the earlier images and files.")
        return reply

    async def _shrink(self, overflow: ChatError) -> bool:
        history, estimate = self._history, size(self._history.kept)
        sent, window = numbers_in(overflow.message)
        if window is None and self._window is None:
            window = history.gauge.tokens(estimate) * 9 // 10
        history.gauge = structs.replace(history.gauge, window=window or history.gauge.window)
        if sent and sent <= 2 * history.gauge.tokens(estimate):  # or it counts the reply in
            history.gauge = history.gauge.corrected(estimate, sent)
        await self._fit(min(self._room() or estimate, estimate * 2 // 3))
        return size(history.kept) < estimate

    def _hide_media(self) -> bool:
        """One picture must not end a conversation with a model that can't see."""
        kept = self._history.kept
        question = kept[-1:] if kept and kept[-1].is_prompt else []
        hidden = [_without_media(each) for each in kept[: len(kept) - len(question)]] + question
        self._history.kept = hidden
        return hidden != kept

    async def _fit(self, room: int | None) -> None:
        history = self._history
        if room is not None and size(history.kept) > room:
            fitted = made_to_fit(history.kept, room, self._can_open)
            staying = {each.number for each in fitted}
            leaving = [each for each in history.kept if each.number not in staying]
            await self._archive(leaving)
            history.kept = fitted
            history.has_evicted |= bool(leaving)

    async def _shorten_new_messages(self) -> None:
        history = self._history
        if self._window is None and size(history.kept) > _FITS_ANYWHERE:
            self._window = await self._model.window()
        limits = self._limits()
        purpose, done = history.shortened
        kept = history.kept
        if purpose != (self._model.name, limits, self._can_open):
            kept, done = [each.showing(each.message.parts, each.recalled) for each in kept], 0
        start = len(kept)
        while start and kept[start - 1].number > done:
            start -= 1
        fresh = [
            shortened(each, limits[not each.is_result], self._can_open) for each in kept[start:]
        ]
        if fresh != kept[start:]:
            await self._archive([])
        history.kept = kept[:start] + fresh
        history.shortened = (
            (self._model.name, limits, self._can_open),
            kept[-1].number if kept else 0,
        )

    def _limits(self) -> tuple[int, int]:
        """For a tool result, and for any other text. They hold still, or the cache would not."""
        window, chosen = self._known_window(), self._toolbox.settings.truncate_limit
        if window is None:
            return chosen or USUAL_RESULT_TOKENS, 10**9
        free = max(window * 3 // 4 - self._history.gauge.opening, window // 3)
        return chosen or min(free // 4, USUAL_RESULT_TOKENS), window

    def _known_window(self) -> int | None:
        return min(filter(None, (self._window, self._history.gauge.window)), default=None)

    def _room(self) -> int | None:
        window = self._known_window()
        most = self._opening.sampling.max_tokens or max(self._model.provider.provider.max_tokens, 0)
        return window and self._history.gauge.room(window, most) - size(
            [Kept.whole(0, 0, self._evicted)]
        )

    async def _archive(self, leaving: list[Kept]) -> None:
        if self._toolbox.memory:
            await self._history.archive(self._toolbox.memory, leaving)


def _without_media(kept: Kept) -> Kept:
    parts = kept.shown.parts[: -1 if kept.recalled else None]
    return kept.showing(list(map(without_media, parts)), kept.recalled)
