load("//tools:defs.bzl", "relabel_tests")

relabel_tests(
    data = ["//:README.md"] + glob(["*.md"]),
    deps = ["//examples"],
)
