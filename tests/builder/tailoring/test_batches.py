import pytest

from llamakiln.builder.tailoring.batches import batches_of

HEADERS = {
    "shared.h": "#pragma once\nint width(int n);\nstatic int one() { return 1; }\n",
    "macro.h": "#pragma once\n#define LIMIT 4\n",
    "plain.h": "int declared();\n#define BLOCK 256\n",
    "unguarded.h": "static int helper() { return 1; }\n",
}
SHARED = '#include "shared.h"\n'


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        ("static int a() { return 1; }", "static int b() { return 2; }", True),
        (
            SHARED + "int width(int n) { return one(); }",
            SHARED + "int b() { return width(one()); }",
            True,
        ),
        ('// a\nstatic int a; char *c = "b";', "static int b; /* a */", True),
        ('#include "plain.h"', '#include "plain.h"\nint b = BLOCK;', True),
        ("using namespace std;", "using namespace std;\nint b;", True),
        ("static int a() { return 1; }", "static int a() { return 2; }", False),
        # The two would compile, and the second would then call the first's overload.
        (SHARED + "static int width(long n) { return 0; }", SHARED + "int b = width(1L);", False),
        ("namespace { int a(int) { return 1; } }", "int a(long); int b = a(1);", False),
        ("template <int n = (1 > 0)> struct tile {};", "int tile;", False),
        ("static __global__ void __launch_bounds__(32) k() {}", "int k;", False),
        ("#define FAST", "#ifdef FAST\nint b;\n#endif", False),
        ('#include "macro.h"', "#ifndef LIMIT\n#define LIMIT 8\n#endif", False),
        ('#include "unguarded.h"', '#include "unguarded.h"', False),
        ("using namespace std;", "int b;", False),
        ('#pragma GCC optimize("Ofast")\nint a;', "int b;", False),
        ("int a;" + " " * 400_000, "int b;", False),
    ],
    ids=lambda value: str(value)[:24],
)
def test_files_go_together_only_if_neither_could_change_the_other(
    tmp_path, first, second, together
):
    for name, text in {**HEADERS, "1.cpp": first, "2.cpp": second}.items():
        (tmp_path / name).write_text(text + "\n")
    paths = [tmp_path / "1.cpp", tmp_path / "2.cpp"]
    assert batches_of(paths) == ([paths] if together else [])
