"""Plot colours: legible on both themes, and distinct under the common colour-vision deficiencies."""

BLUE, ORANGE, GREEN, PINK, GREY = "#3d9be9", "#e8590c", "#12a37f", "#cc79a7", "#8a8f98"
