from torch_dedup.printing import byte_size, counted


def test_a_size_takes_the_unit_in_which_it_rounds_to_less_than_a_thousand():
    sizes = [0, 999, 1000, 999_949, 999_950, 10**12, 10**18]
    assert list(map(byte_size, sizes)) == ["0 B", "999 B", "1.0 kB", "999.9 kB", "1.0 MB", "1.0 TB", "1,000.0 PB"]


def test_only_a_count_of_one_is_singular():
    assert [counted(0, "file"), counted(1, "copy", "copies"), counted(2048, "copy", "copies")] == [
        "0 files",
        "1 copy",
        "2,048 copies",
    ]
