load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "replay",
    deps = [
        "//relabel/episodes",
        "//relabel/goals",
        "//relabel/multitask",
        "//relabel/sampling",
        "//relabel/transforms",
    ],
)
