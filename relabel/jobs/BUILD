load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "jobs",
    deps = [
        "//relabel/episodes",
        "//relabel/formats",
        "//relabel/goals",
        "//relabel/inspection",
        "//relabel/learned",
        "//relabel/planning",
        "//relabel/setups",
        "//relabel/transforms",
    ],
)
