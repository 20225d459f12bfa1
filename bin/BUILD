load("//tools:defs.bzl", "relabel_binaries", "relabel_tests", "sources")

py_library(
    name = "bin",
    srcs = sources(),
    visibility = ["//:__subpackages__"],
    deps = ["//relabel"],
)

relabel_binaries(
    "relabel_*.py",
    deps = [":bin"],
)

relabel_tests(deps = ["//examples"])
