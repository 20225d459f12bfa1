load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "sampling",
    deps = [
        "//relabel/episodes",
        "//relabel/goals",
        "//relabel/transforms",
    ],
)
