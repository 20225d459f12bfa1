load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "planning",
    deps = [
        "//relabel/episodes",
        "//relabel/goals",
        "//relabel/learned",
        "//relabel/sampling",
        "//relabel/transforms",
    ],
)
