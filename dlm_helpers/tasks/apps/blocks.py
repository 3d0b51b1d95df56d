"""Checking a falling-block game by playing it. The player sees the canvas alone, and predicts every next picture."""

from collections import Counter

from .families import Options
from .page import Page, PageFault, expect, numbers_in, parse_colour

Cells = frozenset[tuple[int, int]]  # (lane, depth): pieces enter at depth 0, whichever way that is on the screen
PIECE_SIZES = {"tetrominoes": 4, "trominoes": 3, "dominoes": 2}
KEYS = {"arrows": (("ArrowLeft", "ArrowRight"), ("ArrowUp", "ArrowDown")), "wasd": (("a", "d"), ("w", "s"))}
FEWEST_PIECES = 20
MOST_GAMES = 12
ROOM_TO_PLAY = 4  # empty rows
ROOM_TO_TURN = 8  # empty rows


def shifted(cells: Cells, lanes: int, depth: int) -> Cells:
    return frozenset((x + lanes, y + depth) for x, y in cells)


def shape_of(cells: Cells) -> Cells:
    return shifted(cells, -min(x for x, _ in cells), -min(y for _, y in cells)) if cells else cells


def is_connected(cells: Cells) -> bool:
    reached = frozenset([min(cells)])
    for _ in cells:
        reached = reached.union(*(shifted(reached, *step) for step in ((0, 1), (1, 0), (0, -1), (-1, 0)))) & cells
    return reached == cells


class Game:
    """Plays one game of a `blocks` page, and raises `PageFault` at the first frame that differs from its prediction."""

    def __init__(self, html: str, options: Options, seed: int) -> None:
        self.page = Page(html, seed)
        self.options = options
        self.across = options["across"]
        self.deep = options["deep"]
        self.sideways = options["gravity"] in ("left", "right")
        across, deep = self.page.canvas().size[:: -1 if self.sideways else 1]
        self.cell = across / self.across
        expect(deep == self.cell * self.deep, "the board has another shape")
        self.settled: Cells = frozenset()
        self.pieces = self.cleared = 0
        self.step()
        self.piece = self.seen()

    def seen(self) -> Cells:
        """Return the cells that are drawn on the canvas now."""
        marks, _ = self.page.drawing()
        colours = {parse_colour(name) for name in {mark[3] for mark in marks}}
        expect(colours <= {parse_colour(self.options["colour"])}, "the blocks have another colour")
        cells = [(int(x // self.cell), int(y // self.cell))[:: -1 if self.sideways else 1] for _, x, y, _ in marks]
        backwards = self.options["gravity"] in ("up", "left")
        return frozenset((lane, self.deep - 1 - depth if backwards else depth) for lane, depth in cells)

    def step(self) -> None:
        expect(self.page.tick() == self.options["speed"], f"it does not step every {self.options['speed']} ms")

    def fits(self, piece: Cells) -> bool:
        return all(0 <= x < self.across and 0 <= y < self.deep for x, y in piece) and not piece & self.settled

    def expect_move(self, lanes: int, depth: int, fault: str) -> None:
        if self.fits(moved := shifted(self.piece, lanes, depth)):
            self.piece = moved
        expect(self.seen() == self.settled | self.piece, fault)

    def fall(self) -> None:
        self.step()
        self.expect_move(0, 1, f"pieces do not move {self.options['gravity']} to the end of the board")

    def steer(self, lanes: int) -> None:
        for _ in range(abs(lanes)):
            self.page.press(key := KEYS[self.options["keys"]][self.sideways][lanes > 0])
            self.expect_move(1 if lanes > 0 else -1, 0, f"the key {key} does not steer between the walls")

    def try_keys(self) -> None:
        self.fall()
        self.fall()
        self.page.press(" ")
        if self.options["turning"]:
            turns = [shape_of(frozenset((sign * y, -sign * x) for x, y in self.piece)) for sign in (1, -1)]
            self.piece = self.seen() - self.settled
            expect(shape_of(self.piece) in turns, "space does not turn the piece")
        self.expect_move(0, 0, "space moves the piece")
        self.steer(-self.across)
        self.steer(self.across)

    def landed(self, piece: Cells) -> Cells:
        while self.fits(shifted(piece, 0, 1)):
            piece = shifted(piece, 0, 1)
        return piece

    def merit(self, lanes: int) -> int:
        """Score a sideways move by where the piece would land: deep is good, and covering an empty cell is bad."""
        piece = self.landed(shifted(self.piece, lanes, 0))
        covered = [cell for cell in shifted(piece, 0, 1) - piece - self.settled if cell[1] < self.deep]
        return sum(y for _, y in piece) - 8 * len(covered)

    def land(self) -> None:
        """Let the piece land, and check that it stays there and that full rows clear."""
        while self.piece != self.landed(self.piece):
            self.fall()
        self.step()
        cells = self.settled | self.piece
        full = {depth for depth, count in Counter(y for _, y in cells).items() if count == self.across}
        self.settled = frozenset((x, y + sum(row > y for row in full)) for x, y in cells if y not in full)
        self.pieces += 1
        self.cleared += len(full)
        seen = self.seen()
        self.piece = seen - self.settled
        if self.room() >= ROOM_TO_PLAY:
            right = self.settled <= seen and all(y < ROOM_TO_PLAY for _, y in self.piece)
            expect(right, "a full row does not clear" if full else "a piece does not stay where it lands")

    def room(self) -> int:
        """Return the number of empty rows at the end where pieces enter."""
        return min((y for _, y in self.settled), default=self.deep)

    def play(self, pieces: int) -> None:
        """Play until `pieces` have landed and a row has cleared, or the board is nearly full."""
        while self.room() >= ROOM_TO_PLAY and (self.pieces < pieces or not self.cleared):
            size = PIECE_SIZES[self.options["pieces"]]
            expect(len(self.piece) == size and is_connected(self.piece), f"the pieces are not {self.options['pieces']}")
            has_entered = self.fits(self.piece) and min(y for _, y in self.piece) < 2
            expect(has_entered, f"pieces do not enter so as to move {self.options['gravity']}")
            if self.room() >= ROOM_TO_TURN and self.pieces < 3:
                self.try_keys()
            moves = [lanes for lanes in range(-self.across, self.across) if self.fits(shifted(self.piece, lanes, 0))]
            self.steer(max(moves, key=self.merit))
            self.land()
            score = {"none": [], "row": [10 * self.cleared], "piece": [self.pieces]}[self.options["scoring"]]
            expect(numbers_in(self.page.elements()[0].text) == score, "the score is wrong")


def check_blocks(html: str, options: Options) -> None:
    pieces = cleared = 0
    for seed in range(MOST_GAMES):
        game = Game(html, options, seed)
        game.play(FEWEST_PIECES - pieces)
        pieces += game.pieces
        cleared += game.cleared
        if cleared and pieces >= FEWEST_PIECES:
            return
    raise PageFault(f"no row could be filled in {MOST_GAMES} games")
