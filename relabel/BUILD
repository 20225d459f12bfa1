load("//tools:defs.bzl", "PACKAGES", "relabel_tests", "sources")

# The root module alone. It imports the packages only when a name is used.
py_library(
    name = "init",
    srcs = sources(),
    data = glob([
        "*.pyi",
        "py.typed",
    ]),
    visibility = [":__subpackages__"],
)

py_library(
    name = "relabel",
    visibility = ["//visibility:public"],
    deps = [":init"] + PACKAGES,
)

relabel_tests()
