load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "training",
    deps = [
        "//relabel/envs",
        "//relabel/episodes",
        "//relabel/formats",
        "//relabel/goals",
        "//relabel/offline",
        "//relabel/replay",
        "//relabel/sampling",
        "//relabel/setups",
        "//relabel/transforms",
    ],
)
