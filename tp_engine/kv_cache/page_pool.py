"""The page pool, which is also the prefix cache: a free page keeps its contents until it is needed."""

from collections import Counter, OrderedDict

from tp_engine.messages import PageMove


class PagePool:
    """Counts each page's holders. A full page has a key, which stands for all tokens up to its end."""

    def __init__(self, pages: int, host_pages: int = 0) -> None:
        self.size = pages
        self._moves: list[PageMove] = []
        self._holders: Counter[int] = Counter()
        self._untouched = 0  # Pages from here on have never been used, so a CPU has not yet paid for them.
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._on_host: OrderedDict[bytes, int] = OrderedDict()
        self._host_blank = list(range(host_pages))

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    @property
    def has_blank(self) -> bool:
        """Whether the next allocation will evict nothing."""
        return bool(self._blank) or self._untouched < self.size

    def is_cached(self, key: bytes) -> bool:
        return key in self._page_of or key in self._on_host

    def is_held(self, key: bytes) -> bool:
        """Whether reusing this page leaves `available` as it is."""
        return self._page_of.get(key) in self._holders

    def take_moves(self) -> list[PageMove]:
        """The copies that are due before the next step, in order."""
        moves = self._moves
        self._moves = []
        return moves

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._untouched < self.size:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._evictable.popitem(last=False)
            self._evict(page)
        self._holders[page] = 1
        return page

    def reuse(self, keys: list[bytes]) -> list[int]:
        """Hold the cached pages with these keys, bringing back any that are on the host."""
        # First put them all out of reach of the evictions that bringing one back may cause.
        returning = {}
        for key in keys:
            if key in self._page_of:
                self._evictable.pop(self._page_of[key], None)
                self._holders[self._page_of[key]] += 1
            else:
                returning[key] = self._on_host.pop(key)
        for key, host_page in returning.items():
            page = self.allocate()
            self._moves.append(PageMove(to_host=False, page=page, host_page=host_page))
            self._host_blank.append(host_page)
            self.publish(page, key)
        return [self._page_of[key] for key in keys]

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full, committed page for reuse, unless its twin is on offer already."""
        if key in self._page_of:
            return
        self._page_of[key] = page
        self._key_of[page] = key
        if key in self._on_host:
            self._host_blank.append(self._on_host.pop(key))

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A prefix's end is evicted before its start, which more requests share.
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_of:
                self._evictable[page] = None
            else:
                self._blank.append(page)

    def refresh(self, key: bytes) -> None:
        """Count a page as just used, if it is still cached, so that it is the last to be evicted."""
        if key in self._on_host:
            self._on_host.move_to_end(key)
        elif self._page_of.get(key) in self._evictable:
            self._evictable.move_to_end(self._page_of[key])

    def withdraw(self, key: bytes) -> None:
        """Take one page out of the prefix cache, if it is still there."""
        if key in self._on_host:
            self._host_blank.append(self._on_host.pop(key))
        elif key in self._page_of:
            page = self._page_of.pop(key)
            del self._key_of[page]
            if page in self._evictable:
                del self._evictable[page]
                self._blank.append(page)

    def forget(self) -> None:
        """Withdraw every page from reuse."""
        self._blank += self._evictable
        self._host_blank += self._on_host.values()
        for index in (self._evictable, self._page_of, self._key_of, self._on_host):
            index.clear()

    def _evict(self, page: int) -> None:
        key = self._key_of.pop(page)
        del self._page_of[key]
        if self._host_blank:
            host_page = self._host_blank.pop()
        elif self._on_host:
            _, host_page = self._on_host.popitem(last=False)
        else:
            return
        self._on_host[key] = host_page
        self._moves.append(PageMove(to_host=True, page=page, host_page=host_page))
