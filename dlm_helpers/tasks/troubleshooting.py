"""The `support` task's troubleshooting steps: the stock that answers draw on, and the checks on any such list."""

import re

DEVICES = "phone laptop tablet printer speaker TV router console".split()
COUNTS = range(3, 11)
HIGHEST_GRADE = 5
PROBLEMS = {  # the steps, most useful first
    "will not turn on": """Check that the {0} is plugged in.|Hold the power key for ten seconds.|Try a new wall plug.|
        Look for cuts in the cord.|Let the {0} rest for an hour.|Try a spare cord.|Wipe the dust from the port.|
        Take off all other cords.|Look for a small light on the {0}.""",
    "will not go online": """Turn the {0} off and on.|Check that the Wi-Fi is on.|Move closer to the Wi-Fi box.|
        Type the password in again.|See if a friend can get online.|Turn the Wi-Fi box off and on.|
        Wait five minutes and try again.|Check the date and time on the {0}.|Pick your Wi-Fi name from the list.""",
    "is very slow": """Close the things you do not need.|Turn the {0} off and on.|Throw out old files.|
        Get the latest update.|Let the {0} cool down.|Do one job at a time.|Stop any big downloads.|
        Check how much space is left.|Let the {0} rest for an hour.""",
    "gets too hot": """Turn the {0} off for a while.|Move it out of the sun.|Put it on a hard, flat desk.|
        Wipe the dust from the air holes.|Take off any case or cover.|Leave some room around the {0}.|
        Point a fan at it.|Do one job at a time.|Use the cord that came with it.""",
}
LAST_STEP = "If that does not help, call us."
REQUESTS = (
    "My {device} {problem}. Give me {count} numbered steps in plain words.",
    "List {count} simple steps to try when a {device} {problem}.",
)
JARGON = """firmware driver bios dns dhcp ip ssid cache reboot kernel protocol configuration configure diagnostic
    peripheral bandwidth latency interface adapter ethernet cpu ram registry initialize troubleshoot""".split()


def write_steps(device: str, problem: str, count: int) -> str:
    steps = [*(step.strip().format(device) for step in PROBLEMS[problem].split("|")[: count - 1]), LAST_STEP]
    return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))


def syllables(word: str) -> int:
    """Estimate a word's syllables from its spelling: the runs of vowels, less a silent ending."""
    word = re.sub(r"(?<=[^aeioul])e$|(?<=[aeiou]l)e$|(?<=[^aeioutd])ed$|(?<=[^aeioucgsxzh])es$", "", word.lower())
    return max(1, len(re.findall(r"[aeiouy]+", word)))


def reading_grade(text: str) -> float:
    """Return the Flesch-Kincaid grade level of `text`. A line break ends a sentence too."""
    words = re.findall(r"[^\W\d_]+(?:['-][^\W\d_]+)*", text)
    if not words:
        raise ValueError("text with no words has no reading grade")
    sentences = sum(any(map(str.isalpha, part)) for part in re.split(r"[.!?\n]+", text))
    return 0.39 * len(words) / sentences + 11.8 * sum(map(syllables, words)) / len(words) - 15.59


def fault_in_steps(text: str, count: int) -> str | None:
    """Return what is wrong with `text` as a list of `count` numbered steps in plain words, or None."""
    lines = [re.fullmatch(r"([0-9]+)[.)] +(.*[^\W\d_].*)", line.strip()) for line in text.splitlines() if line.strip()]
    steps = [line[2] for line in lines if line]
    if [line and line[1] for line in lines] != [str(number + 1) for number in range(len(lines))]:
        return "its lines are not numbered 1, 2, 3 and so on"
    if len(steps) != count:
        return f"it has {len(steps)} steps, not {count}"
    if len({step.lower() for step in steps}) < count:
        return "it repeats a step"
    if jargon := re.search(rf"\b(?:{'|'.join(JARGON)})(?:s|ed|ing)?\b", text, re.IGNORECASE):
        return f"it uses the jargon {jargon[0]!r}"
    if (grade := reading_grade("\n".join(steps))) > HIGHEST_GRADE:
        return f"its reading grade is {grade:.1f}"
    return None
