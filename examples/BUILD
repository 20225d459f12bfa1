load("//tools:defs.bzl", "relabel_tests", "sources")

py_library(
    name = "examples",
    srcs = sources(),
    deps = ["//relabel"],
)

relabel_tests(deps = [":examples"])
