load("//tools:defs.bzl", "relabel_tests")

relabel_tests(
    all_slow = True,
    data = ["//:README.md"] + glob(["*.md"]),
    deps = ["//examples"],
)
