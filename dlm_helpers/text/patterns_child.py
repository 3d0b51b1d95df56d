"""The child process of `patterns.byte_automaton`. It reads a pattern, and prints its automaton as JSON."""

import json
import sys

END = 256
TOO_LARGE = 3


def main(max_states: int, megabytes: int) -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    from outlines_core import Index, Vocabulary

    # With no anchor, `a|ab` would stop at `a`. The library also builds a search from every offset, which grows
    # exponentially unless the pattern opens with a character that it has nowhere else. That NUL is skipped below.
    index = Index(rf"\x00(?:{sys.stdin.read()})\z", Vocabulary(END, {bytes([byte]): [byte] for byte in range(256)}))
    transitions = index.get_transitions()
    final = set(index.get_final_states())
    start = transitions[index.get_initial_state()][0]
    states = [start]
    numbers = {start: 0}
    moves = []
    for state in states:  # grows as new states are met
        moves.append([-1] * 256)
        for byte, target in transitions.get(state, {}).items():
            if byte != END:
                if target not in numbers:
                    numbers[target] = len(states)
                    states.append(target)
                moves[-1][byte] = numbers[target]
        if len(states) > max_states:
            sys.exit(TOO_LARGE)
    json.dump([moves, [state in final for state in states]], sys.stdout)


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except MemoryError:
        sys.exit(TOO_LARGE)
