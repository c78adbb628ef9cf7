"""Steps and values in the containers that other libraries use."""

import array
import collections
import dataclasses
import enum
import types

import numpy as np
import pydantic
import pytest

import replaybank as rb
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.schema.roles import first_schema
from replaybank.protocol.schema.schema import Schema

Point = collections.namedtuple("Point", "x y")


class TianshouBatch:
    """Like Tianshou's Batch, this is no Mapping: it borrows its `__dict__`'s methods, and iterates over rows."""

    def __init__(self, **items):
        vars(self).update(items)

    def get_keys(self):
        return vars(self).keys()

    def __getattr__(self, name):
        return getattr(self.__dict__, name)

    def __len__(self):
        return min(map(len, vars(self).values()), default=0)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key):
        if isinstance(key, str):
            return vars(self)[key]
        return TianshouBatch(**{name: value[key] for name, value in vars(self).items()})


@dataclasses.dataclass
class NonTensor:
    """Like TensorDict's NonTensorData: one value that stands for each of `count` rows."""

    data: object
    count: int | None = None
    _is_non_tensor = True

    def tolist(self):
        return self.data if self.count is None else [self.data] * self.count

    def detach(self):
        return self


class TensorDict(collections.UserDict):
    """Indexing gives a non-tensor entry's one value, and `items` gives its wrapper."""

    def __getitem__(self, key):
        value = self.data[key]
        return value.data if isinstance(value, NonTensor) else value

    def items(self):
        return self.data.items()


class Keyed:
    def __init__(self, **items):
        self._items = items

    def keys(self):
        return list(self._items)

    def __getitem__(self, key):
        return self._items[key]


class Table(Keyed):
    """Like a DataFrame: its columns have names, and it is an array too."""

    def __array__(self, dtype=None, copy=None):
        return np.stack(list(self._items.values()), axis=-1)


def as_namedtuple(**items):
    return collections.namedtuple("Step", items)(**items)


def as_dataclass(**items):
    return dataclasses.make_dataclass("Step", items, slots=True, frozen=True)(**items)


def as_attrs(**items):
    attributes = tuple(types.SimpleNamespace(name=name) for name in items)
    return type("Step", (), {"__attrs_attrs__": attributes, **items})()


def as_model(**items):
    return pydantic.create_model("Step", **dict.fromkeys(items, (object, ...)))(**items)


NESTING = [as_dataclass, as_attrs, as_model, types.SimpleNamespace, TianshouBatch, Keyed]
each_container = pytest.mark.parametrize("make", [*NESTING, as_namedtuple, Table])


def add(buffer, *steps, **options):
    with buffer.writer(**options) as writer:
        for step in steps:
            writer.add(step)


def assert_holds(buffer, expected):
    np.testing.assert_equal(buffer.at(slice(None)).data, expected)


@each_container
def test_every_call_takes_named_items(circular, make):
    buffer = circular()
    add(buffer, make(obs=[1, 2], text="a"), make(text="b", obs=[3, 4]))
    add(buffer, make(obs=[[5, 6]], text=["c"]), num_envs=1, autoreset="disabled")
    ids = buffer.append(make(obs=[[0, 0]], text=["?"]))
    buffer.update(ids, make(text=["d"], obs=[[7, 8]]))
    assert_holds(buffer, {"obs": [[1, 2], [3, 4], [5, 6], [7, 8]], "text": ["a", "b", "c", "d"]})
    with pytest.raises(rb.InvalidRequest, match="'text' is missing, field 'txt' is not in the schema"):
        add(buffer, make(obs=[1, 2], txt="a"))


@each_container
def test_a_schema_can_be_declared_in_them(circular, make):
    buffer = circular(schema=make(obs=rb.Field(2, "uint8"), text=rb.Field(dtype=str)))
    assert buffer.info()["schema"] == {"obs": {"dtype": "uint8", "shape": [2]}, "text": {"dtype": "str", "shape": []}}


@pytest.mark.parametrize("make", NESTING)
def test_nested_ones_come_back_as_dicts(circular, make):
    buffer = circular()
    buffer.append({"obs": make(x=[1], inner=make(y=[2]), info=make())})
    add(buffer, {"obs": make(x=3, inner=make(y=4))}, make(obs={"x": 5, "inner": {"y": 6}}))
    assert_holds(buffer, {"obs": {"x": [1, 3, 5], "inner": {"y": [2, 4, 6]}}})


def test_what_is_nested_and_has_an_order_keeps_it(circular):
    buffer = circular()
    buffer.append(as_namedtuple(point=Point([1], [2]), table=Table(x=[3], y=[4])))
    assert list(buffer.info()["schema"]) == ["point.0", "point.1", "table"]
    assert_holds(buffer, {"point": ([1], [2]), "table": [[3, 4]]})


@pytest.mark.parametrize("extra", [{}, {"info": {}}], ids=["picked", "walked"])
@pytest.mark.parametrize("make", [as_namedtuple, Table])
def test_it_goes_by_name_where_the_schema_has_names(circular, make, extra):
    buffer = circular(schema={"point": {"x": rb.Field(), "y": rb.Field()}})
    add(buffer, {"point": make(y=2, x=1)} | extra)
    assert_holds(buffer, {"point": {"x": [1], "y": [2]}})


def test_a_namedtuple_fits_a_tuple_that_was_made_over_http(client, http):
    client.create("a", capacity=9)
    http.post("/v1/buffers/a/append", json={"rows": {"point.0": [1], "point.1": [2]}})
    add(client.buffer("a"), {"point": Point(3, 4)})
    assert client.buffer("a").at([0, 1])["point.1"].tolist() == [2, 4]


@pytest.mark.parametrize("make", [as_namedtuple, as_dataclass])
def test_a_step_in_them_is_not_walked(make, monkeypatch):
    step = make(obs=as_dataclass(x=1.0, y=2.0), action=3)
    packer = Packer(first_schema(step, None, batched=False))
    monkeypatch.delattr(Schema, "leaves")
    assert packer.pack_step(step, b"") == packer.pack_step({"obs": {"x": 1.0, "y": 2.0}, "action": 3}, b"")


def test_a_field_may_be_called_keys(circular):
    buffer = circular()
    add(buffer, TianshouBatch(keys=2, items=3))
    assert_holds(buffer, {"keys": [2], "items": [3]})


@pytest.mark.parametrize("make", [TensorDict, dict])
def test_a_tensordict_may_hold_strings_and_plain_numbers(circular, make):
    buffer = circular()
    buffer.append(make(x=[1, 2], task=NonTensor("go", 2), level=NonTensor(7, 2)))
    add(buffer, make(x=3, task=NonTensor("stop"), level=NonTensor(8)))
    assert_holds(buffer, {"x": [1, 2, 3], "task": ["go", "go", "stop"], "level": [7, 7, 8]})


def test_structured_arrays_and_their_records(circular):
    dtype = [("obs", [("position", "f4", (2,))]), ("action", "i1"), ("name", "U4")]
    rows = np.array([(([1, 2],), 3, "a"), (([4, 5],), 6, "bc")], dtype)
    buffer = circular()
    add(buffer, rows[0], rows.view(np.recarray)[1])
    buffer.append(rows[:1])
    buffer.append({"obs": rows["obs"][1:], "action": [6], "name": ["bc"]})
    assert_holds(buffer, {"obs": {"position": [[1, 2], [4, 5]] * 2}, "action": [3, 6] * 2, "name": ["a", "bc"] * 2})
    assert buffer.at([0])["action"].dtype == np.int8


def test_a_batch_can_be_appended(circular):
    source, target = circular(), circular()
    source.append({"obs": {"x": [1, 2]}})
    target.append(source.at([1]))
    assert_holds(target, {"obs": {"x": [2]}})


@pytest.mark.parametrize(
    "empty", [[{}, {}], ({}, {}), np.array([{}, {}]), [{"agent": {}}] * 2, [[{}], [{}]], TianshouBatch()]
)
def test_empty_dicts_among_rows_are_left_out(circular, empty):
    buffer = circular()
    ids = buffer.append({"x": [0, 0], "info": empty, "none": [[], []]})
    add(buffer, {"x": [3, 4], "info": empty, "none": [[], []]}, num_envs=2, autoreset="disabled")
    buffer.update(ids, {"x": [1, 2], "info": empty})
    assert_holds(buffer, {"x": [1, 2, 3, 4], "none": np.zeros((4, 0))})


def test_a_defaultdict_does_not_make_up_a_missing_field(circular):
    buffer = circular(schema={"info": {"cost": rb.Field()}})
    with pytest.raises(rb.InvalidRequest, match=r"'info\.cost' is missing"):
        add(buffer, {"info": collections.defaultdict(float, costs=5.0)})


Move = enum.Enum("Move", {"LEFT": 1, "RIGHT": 2})
Mood = enum.Enum("Mood", {"CALM": "calm"})


@pytest.mark.parametrize(
    "values",
    [
        collections.deque([1, 2]),
        collections.deque([Move.LEFT, 2]),
        range(1, 3),
        array.array("q", [1, 2]),
        np.array([1, 2], object),
        [np.array(1), np.array(2, object)],
        [Move.LEFT, Move.RIGHT],
        {"a": 1, "b": 2}.values(),
    ],
)
def test_sequences_of_numbers(circular, values):
    rows, steps, varying = circular(), circular(), circular(schema={"x": rb.Field((None,), "int8")})
    rows.append({"x": values})
    assert_holds(rows, {"x": [1, 2]})
    assert rows.at([0])["x"].dtype == np.int64
    for buffer in (steps, varying):
        add(buffer, {"x": values})
        buffer.append({"x": [values]})
        assert_holds(buffer, {"x": [[1, 2], [1, 2]]})


@pytest.mark.parametrize("make", [collections.deque, collections.UserList, lambda rows: np.array(rows, object), tuple])
def test_sequences_of_text_and_of_unequal_rows(circular, make):
    buffer = circular()
    ids = buffer.append({"text": make(["?", "?"]), "tokens": make([range(0), range(2)])})
    buffer.update(ids, {"text": make(["a", "b"]), "tokens": make([[1], [2, 3]])})
    assert_holds(buffer, {"text": ["a", "b"], "tokens": [[1], [2, 3]]})


def test_enums_and_boxed_values(circular):
    buffer = circular()
    step = {"move": Move.RIGHT, "mood": Mood.CALM, "name": np.array("a"), "by": {Mood.CALM: 1}}
    add(buffer, step, step)
    buffer.append({"move": [Move.LEFT], "mood": [Mood.CALM], "name": [np.array("b")], "by": {"calm": [1]}})
    assert_holds(buffer, {"move": [2, 2, 1], "mood": ["calm"] * 3, "name": ["a", "a", "b"], "by": {"calm": [1] * 3}})


def test_tensors_with_gradients_anywhere_in_a_sequence(circular):
    import torch

    one = torch.ones((), requires_grad=True)
    buffer = circular()
    buffer.append({"mixed": [0.5, one], "nested": [[one], [one * 2]], "deque": collections.deque([one.bfloat16()] * 2)})
    assert_holds(buffer, {"mixed": [0.5, 1], "nested": [[1], [2]], "deque": [1, 1]})
    assert buffer.at([0])["nested"].dtype == buffer.at([0])["deque"].dtype == np.float32


@dataclasses.dataclass
class Unfinished:
    reward: float = dataclasses.field(init=False)


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        ((1, 2), "got tuple, which has no named items"),
        (object(), "got object, which has no named items"),
        ([Point(1, 2)], "got list of Point: pass them one at a time"),
        ({"x": {1, 2}}, "'x' holds a set, which has no order"),
        ({"x": iter([1, 2])}, "'x' holds a list_iterator, which can be read only once"),
        ({"x": [{"a": 1}, {}]}, "'x' holds a dict where numbers belong"),
        ({"x": ["a", "b"]}, "one string for each row"),
        ({"x": np.array([1, None])}, "'x' holds None"),
        ({"x": [1, 2**64]}, "'x' holds 18446744073709551616"),
        (Unfinished(), "'reward' of Unfinished has no value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(circular, step, complaint):
    with pytest.raises(rb.InvalidRequest, match=complaint):
        add(circular(), step)
