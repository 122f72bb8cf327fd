import pytest

from moequant import MoequantError
from moequant.system.sizes import format_minimum, parse_size


@pytest.mark.parametrize(
    ("size", "count"),
    [("8GB", 8 * 10**9), (" 1.5 gib", 3 << 29), ("8.2MB", 8_200_000), ("2MiB", 2 << 20), ("64kB", 64_000), (7, 7)],
)
def test_sizes_are_decimal_unless_written_binary(size, count):
    assert parse_size(size, "--size") == count


@pytest.mark.parametrize("size", ["8", "8G", "GB", "", "-1GB", "0GB", "1e3MB", "8,5GB", 0, -1, 8.0, True, None])
def test_anything_else_is_refused_by_name(size):
    with pytest.raises(MoequantError, match="--size must be a size such as"):
        parse_size(size, "--size")


@pytest.mark.parametrize(
    ("count", "text"), [(6_684_672, "6.69MB"), (6_680_000, "6.68MB"), (999_000_001, "1GB"), (12, "1kB")]
)
def test_a_minimum_can_be_typed_back(count, text):
    assert format_minimum(count) == text
    assert parse_size(text, "--size") >= count
