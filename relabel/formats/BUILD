load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "formats",
    deps = [
        "//relabel/episodes",
        "//relabel/replay",
    ],
)
