load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "online",
    deps = [
        "//relabel/episodes",
        "//relabel/formats",
        "//relabel/goals",
        "//relabel/sampling",
        "//relabel/setups",
        "//relabel/transforms",
    ],
)
