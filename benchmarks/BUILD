load("//tools:defs.bzl", "relabel_tests", "sources")

py_library(
    name = "benchmarks",
    testonly = True,
    srcs = sources(),
    deps = [
        "//examples",
        "//relabel",
        "//relabel/testing",
        "//tools",
    ],
)

relabel_tests(deps = [":benchmarks"])
