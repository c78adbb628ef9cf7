import collections
import pickle

import numpy as np
import pytest

import replaybank as rb
from replaybank.protocol.arrays import DTYPES
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.schema.schema import Schema


def add(buffer, *steps):
    with buffer.writer() as writer:
        for step in steps:
            writer.add(step)


def test_structure_and_order_are_kept(circular):
    buffer = circular()
    point = collections.namedtuple("point", "x y")
    step = {"z": (1, {"b": 2.5, "a": [True]}), "camera.top": 3, "agents": {1: 4, 0: 5}, "p": point(6, 7), "info": {}}
    add(buffer, step)
    batch = buffer.at([0])
    expected = {"z": ([1], {"b": [2.5], "a": [[True]]}), "camera.top": [3], "agents": {1: [4], 0: [5]}, "p": ([6], [7])}
    np.testing.assert_equal(batch.data, expected)
    assert type(batch["z"]) is tuple and list(batch["z"][1]) == ["b", "a"] and list(batch.data) == list(expected)
    assert batch["z.1.b"] is batch["z"][1]["b"]
    buffer.append(batch.data)
    assert len(buffer) == 2


def test_dtypes_are_kept_and_the_reward_is_float32(circular):
    buffer = circular()
    step = {"reward": 0, "big": 2**53 + 1, "half": np.float16(0.1), "float": 0.1, "flag": True}
    add(buffer, step, step | {"reward": 0.5})
    data = buffer.at([1]).data
    assert {name: value.item() for name, value in data.items()} == step | {"reward": 0.5}
    assert [value.dtype for value in data.values()] == ["float32", "int64", "float16", "float64", "bool"]


def test_a_declared_schema_wins(circular):
    buffer = circular(schema={"reward": rb.Field(dtype=np.float64), "obs": {"x": rb.Field(2, "uint8")}})
    add(buffer, {"reward": 0.1, "obs": {"x": (1, 2.0)}})
    np.testing.assert_equal(buffer.at([0]).data, {"reward": [0.1], "obs": {"x": [[1, 2]]}})
    assert buffer.at([0])["obs.x"].dtype == np.uint8


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int64", 0.5),
        ("uint8", 300),
        ("uint8", np.int8(-1)),
        ("int64", np.uint64(2**63)),
        ("int32", np.nan),
        ("bool", 2),
        ("float32", 1e300),
        ("float16", 70_000.0),
        ("float64", 2**53 + 1),
    ],
)
def test_a_lossy_value_is_refused(circular, dtype, value):
    buffer = circular(schema={"x": rb.Field((), dtype)})
    with pytest.raises(rb.InvalidRequest, match=f"field 'x' stores {dtype}"):
        buffer.append({"x": [value]})
    with pytest.raises(rb.InvalidRequest, match=f"field 'x' stores {dtype}"):
        add(buffer, {"x": value})
    assert len(buffer) == 0


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_step_packer_agrees_with_pack_rows(dtype, shape):
    def outcome(pack):
        try:
            return pack()
        except rb.InvalidRequest:
            return None

    schema = Schema.declare({"x": rb.Field(shape, dtype)})
    values = [0, 1, 2, -1, 255, 256, 2**24 + 1, 2**63 - 1, 2**63, 2**70, True, 0.5, 0.1, 1e10, 1e300, np.inf, "1", None]
    values += [np.float32(0.1), np.float64(1e300), np.float16(3), np.True_, np.int64(-5), np.int32(300), np.uint8(7)]
    pairs = [[value, value] for value in values]
    for value in [*values, *pairs, *map(np.array, pairs), np.zeros((1, 2)), [0.5]]:
        fast = outcome(lambda: Packer(schema).pack_step({"x": value}, b""))  # noqa: B023
        assert fast == outcome(lambda: Packer(schema).pack_rows({"x": [value]})[0, 16:].tobytes()), value  # noqa: B023


@pytest.mark.parametrize(
    ("obs", "complaint"),
    [
        ({"joints": [1, 2, 3], "grip": 1, "extra": 1}, "'obs.extra' is not in the schema"),
        ({"joints": [1, 2, 3]}, "'obs.grip' is missing"),
        ({"joints": [1], "grip": 1}, r"'obs.joints' has shape \(1,\), but the buffer stores \(3,\)"),
        ({"joints": [1, [2], 3], "grip": 1}, "'obs.joints' is not an array"),
        ({"joints": [1, 2, 3], "grip": None}, "'obs.grip' is None"),
    ],
)
def test_fields_are_refused_by_path(circular, obs, complaint):
    buffer = circular()
    add(buffer, {"obs": {"joints": [1, 2, 3], "grip": 0}}, {"obs": {"grip": 9, "joints": [4, 5, 6]}})
    with pytest.raises(rb.InvalidRequest, match=complaint):
        add(buffer, {"obs": obs})
    np.testing.assert_equal(buffer.at(slice(None))["obs"], {"joints": [[1, 2, 3], [4, 5, 6]], "grip": [0, 9]})


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ({"a": np.zeros(2), "b": np.zeros(3)}, "'b' has shape"),
        ({"a": 1.0}, "no leading axis"),
        ({"a": np.array([None, None])}, "holds None"),
        ({"a": np.zeros(2, complex)}, "dtype complex"),
        ({}, "1 to 1024 fields"),
        ({"a.b": [1], "a": {"b": [1]}}, "two fields"),
        ([{"a": 1}], "dict of fields"),
    ],
)
def test_a_bad_first_append_fixes_no_schema(circular, rows, complaint):
    buffer = circular()
    with pytest.raises(rb.InvalidRequest, match=complaint):
        buffer.append(rows)
    assert buffer.info()["schema"] is None


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([(4, None)], "only a field's first axis can vary"),
        ([(None, None)], "only a field's first axis can vary"),
        ([(-1, 4)], "length that varies is None"),
        (["float32"], "give a tuple of integers"),
        ([(1,) * 17], "17 axes are over the limit of 16"),
        ([(2**20, 2**20)], "over the limit of 1,073,741,824 elements"),
        ([(None,), str], "leave out the shape"),
        ([(None, 0)], "axis of size 0"),
    ],
)
def test_a_bad_shape_is_refused_for_its_own_reason(arguments, complaint):
    with pytest.raises(rb.InvalidRequest, match=complaint):
        rb.Field(*arguments)


def test_a_schema_of_one_field_needs_a_name(circular):
    with pytest.raises(rb.InvalidRequest, match="gives each Field a name"):
        circular(schema=rb.Field(4))


def test_a_float_after_a_first_integer_names_the_fix(circular):
    buffer = circular()
    with pytest.raises(rb.InvalidRequest, match=r"cannot hold 0\.5.*Field\(\(\), 'float32'\).*0\.0, not 0"):
        add(buffer, {"cost": 0}, {"cost": 0.5})
    assert buffer.at(slice(None))["cost"].tolist() == [0]


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [({"info": {}}, "has no field: give .* text"), ({"text": "a"}, "lists of the shape of the ids")],
)
def test_a_refused_update_speaks_of_the_update(circular, rows, complaint):
    buffer = circular()
    with pytest.raises(rb.InvalidRequest, match=complaint):
        buffer.update(buffer.append({"text": ["a"]}), rows)


def test_array_layouts(circular):
    grid = np.arange(24.0).reshape(2, 3, 4)
    rows = {"transposed": grid.transpose(0, 2, 1), "strided": grid[:, ::2, ::-1], "big": grid.astype(">f4")}
    rows |= {"scalar": np.array([1, 2]), "empty": np.zeros((2, 0))}
    buffer = circular()
    buffer.append(rows)
    add(buffer, *({name: np.asarray(value[i]) for name, value in rows.items()} for i in range(2)))
    assert len(buffer.append({name: value[:0] for name, value in rows.items()})) == 0
    np.testing.assert_equal(buffer.at([0, 1]).data, rows)
    np.testing.assert_equal(buffer.at([2, 3]).data, rows)


@pytest.mark.parametrize("width", [2, 300_000])
def test_the_caller_owns_its_arrays(circular, width):
    buffer, value = circular(), np.zeros(width, np.float32)
    with buffer.writer() as writer:
        for n in (1, 2, 3):
            value[:] = n
            writer.add({"x": value, "flag": True})
    batch = buffer.sample(3)
    for array in (batch["x"], batch["flag"], batch.ids, batch.probabilities):
        assert array.flags.c_contiguous and array.flags.aligned
        array[:] = 0
    assert np.all(buffer.at(slice(None))["x"].T == [1, 2, 3])


def test_two_first_appends_that_race(client):
    first, second = client.create("a", capacity=9), client.buffer("a")
    first.append({"x": np.float32([1]), "y": [1]})
    second.append({"y": [2.0], "x": [0.1]})
    np.testing.assert_equal(first.at([1]).data, {"x": np.float32([0.1]), "y": [2]})


def test_a_handle_follows_a_replaced_buffer(client):
    old = client.create("a", capacity=9)
    old.append({"x": [1]})
    client.create("a", capacity=9, if_exists="replace")
    old.append({"y": [0.5]})
    assert old.at([0])["y"] == 0.5


def test_an_old_handle_does_not_round_by_the_old_schema(client):
    old = client.create("a", capacity=9, schema={"x": rb.Field((), "float16")})
    for schema in ({"x": rb.Field((), "float64")}, None):
        client.create("a", capacity=9, schema=schema, if_exists="replace")
        pickle.loads(pickle.dumps(old)).append({"x": [1234.567]})
        assert old.at([0])["x"] == 1234.567
