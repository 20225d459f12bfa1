load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "beam",
    deps = [
        "//relabel/episodes",
        "//relabel/formats",
        "//relabel/jobs",
        "//relabel/transforms",
    ],
)
