import pytest

import shardwright as sw
from shardwright.core.system import files

T = "tensor<i32>"


def calls(depth, fan=1):
    bodies = [f"%y = func.call @f{i + 1}(%x) : ({T}) -> {T}\n" for i in range(depth)]
    bodies = ["".join(body.replace("%y", f"%y{k}") for k in range(fan)) + f"return %y0 : {T}" for body in bodies]
    names = ["@main", *(f"private @f{i + 1}" for i in range(depth))]
    return "\n".join(
        f"func.func {n}(%x: {T}) -> {T} {{ {b} }}" for n, b in zip(names, [*bodies, f"return %x : {T}"], strict=True)
    )


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("module {" * 100_000, "nests brackets more than 400"),
        (f"func.func @main(%x: {'tuple<' * 5000}", "nests brackets"),
        (calls(2000), "nest more than 64"),
        (calls(40, fan=2), "the limit is 5,000,000"),
    ],
    ids=["modules", "types", "calls", "ops"],
)
def test_a_program_past_a_limit_is_refused(module, message):
    with pytest.raises(sw.ShardingError, match=message):
        sw.partition(module, mesh={"x": 2})


def test_a_program_within_the_limits_is_planned_for_the_largest_real_mesh():
    text = f"// {'(' * 999}\n" + calls(60)
    assert sw.partition(text, mesh={"x": 256, "y": 256}, hardware="h100").collectives == []


def test_a_mesh_or_a_file_past_a_limit_is_refused(tmp_path):
    for mesh in ({"x": 1 << 21}, dict.fromkeys("abcdefghi", 2)):
        with pytest.raises(sw.ShardingError, match="at most"):
            sw.partition(calls(1), mesh=mesh)
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(sw.ShardingError, match="more than 2,147,483,648 bytes"):
        files.read(str(tmp_path / "sparse"))
