load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "offline",
    deps = [
        "//relabel/episodes",
        "//relabel/formats",
        "//relabel/goals",
        "//relabel/replay",
        "//relabel/sampling",
        "//relabel/transforms",
    ],
)
