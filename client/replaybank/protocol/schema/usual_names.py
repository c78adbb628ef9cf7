"""What other libraries call the fields that have a role."""

import re

_NAMES = {
    "obs": "obs observation observations state states",
    "reward": "reward rewards rew rews",
    "terminated": "terminated terminateds termination terminations terminal terminals is_terminal is_terminated term",
    "truncated": "truncated truncateds truncation truncations is_truncated trunc timeouts time_outs "
    "timeout time_out time_limit",
    "done": "done dones is_done dones_float is_last episode_end episode_ends end_of_episode last",
    "continues": "continues discount discounts not_done not_dones not_terminal nonterminal nonterminals non_terminal "
    "mask masks cont",
    "first": "is_first episode_start episode_starts start_of_episode step_type first",
    "episode": "episode episode_id episode_ids episode_index eps_id traj_id traj_ids trajectory_id",
}
_ROLE_OF = {name: role for role, names in _NAMES.items() for name in names.split()}

# People also use these for seconds or a row's index, so only a boolean one is surely a flag.
FLAG_IF_BOOLEAN = {"timeout", "time_out", "time_limit", "cont", "term", "trunc"}
FLAG_IF_BOOLEAN |= {"episode_start", "episode_starts", "episode_end", "episode_ends"}
# These are flags if boolean, and otherwise hardly ever.
FLAG_ONLY_IF_BOOLEAN = {"first", "last"}
# As often a mask of actions, of padding or of the loss.
MASKS = {"mask", "masks"}

# Where environments and collectors put these two when they are not at the top of a step.
_NESTED_ROLES = ("truncated", "episode")
_NESTS = ("info", "infos", "extras", "collector")
_NEXT = re.compile(r"next[._](?P<a>.+)|(?P<b>[^.]+)_(?:next|tp1|prime)(?P<c>\..+)?|new_(?P<d>(?:obs|state).*)")


def spelled(name: str) -> str:
    """`isTerminal` and `IS_TERMINAL` as `is_terminal`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def present_twin(name: str) -> str | None:
    """The spelled name of what a next-step field is the next of: `obs.arm` for `obs_next.arm`. None for any other."""
    match = _NEXT.fullmatch(spelled(name))
    return "".join(filter(None, match.groups())) if match else None


def usual_word(name: str) -> str:
    """The part of a field's name that may tell its role: `done` in `next.done` and in `done.agent_0`."""
    top, *below = (present_twin(name) or spelled(name)).split(".")
    if top in _NESTS and below and _ROLE_OF.get(below[-1]) in _NESTED_ROLES:
        return below[-1]
    return top


def is_inside_subtree(name: str) -> bool:
    """Whether the field lies below its usual word, as `done.agent_0` does."""
    return (present_twin(name) or spelled(name)).rpartition(".")[2] != usual_word(name)


def usual_role(name: str) -> str | None:
    return _ROLE_OF.get(usual_word(name))
