load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "inspection",
    deps = [
        "//relabel/episodes",
        "//relabel/formats",
        "//relabel/goals",
        "//relabel/transforms",
    ],
)
