load("//tools:defs.bzl", "relabel_tests", "sources")

py_library(
    name = "testing",
    testonly = True,
    srcs = sources(),
    visibility = ["//:__subpackages__"],
    deps = ["//relabel"],
)

relabel_tests()
