load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "learned",
    deps = [
        "//relabel/episodes",
        "//relabel/formats",
        "//relabel/goals",
        "//relabel/replay",
        "//relabel/sampling",
        "//relabel/transforms",
    ],
)
