load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "beam",
    deps = [
        "//relabel/episodes",
        "//relabel/goals",
        "//relabel/sampling",
        "//relabel/transforms",
    ],
)
