"""Which sequence of an API request a request is.

vLLM's API makes a request of its own for each prompt of a list, and for each of `n` samples. Only
their ids tell them from unrelated requests.
"""

import re
from dataclasses import dataclass

_LISTED = re.compile(r"(cmpl-.*)-(0|[1-9][0-9]{0,4})", re.DOTALL)
_SAMPLE = re.compile(r"([0-9]{1,9})_(.*)", re.DOTALL)


@dataclass(frozen=True)
class Place:
    list_id: str = ""  # Shared by a completion's prompts. One prompt looks like a list's first.
    prompt: int = 0
    parent: str = ""  # Shared by a prompt's samples, if it has several.
    sample: int = 0
    one_answer: bool = False  # The API answers once for all, with one sequence's params.
    scattered: bool = False  # The API may give the others to other data-parallel engines.


def read_place(
    request_id: str, external_id: str, one_answer: bool, scattered: bool, sender: str = ""
) -> Place:
    """`external_id` is the id before vLLM adds a sample's number and a random suffix.

    `sender` names the API's process, since two may be sent one id at once.
    """
    listed, sample = _LISTED.fullmatch(external_id), _SAMPLE.fullmatch(request_id)
    in_list = (sender + listed[1], int(listed[2])) if listed else ("", 0)
    if sample and external_id and sample[2].startswith(external_id):
        return Place(*in_list, sender + sample[2], int(sample[1]), one_answer, scattered)
    return Place(*in_list, "", 0, one_answer, scattered)
