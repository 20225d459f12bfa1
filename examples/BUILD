load("//tools:defs.bzl", "relabel_tests", "sources")

py_library(
    name = "examples",
    srcs = sources(),
    visibility = ["//:__subpackages__"],
    deps = ["//relabel"],
)

relabel_tests(deps = [":examples"])
