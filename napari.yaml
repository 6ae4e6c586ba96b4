name: napari-congeal
display_name: Congeal
categories: [Image Processing, Transformations]
contributions:
  commands:
    - id: napari-congeal.drifting_micrograph
      title: Open a drifting micrograph
      python_name: napari_congeal.plugin.samples:drifting_micrograph
    - id: napari-congeal.digits
      title: Open handwritten digits
      python_name: napari_congeal.plugin.samples:digits
    - id: napari-congeal.faces
      title: Open faces
      python_name: napari_congeal.plugin.samples:faces
    - id: napari-congeal.align
      title: Align stack
      python_name: napari_congeal.widgets:AlignWidget
    - id: napari-congeal.apply
      title: Apply alignment
      python_name: napari_congeal.widgets:ApplyWidget
    - id: napari-congeal.model
      title: Shape-intensity model
      python_name: napari_congeal.widgets:ModelWidget
    - id: napari-congeal.explore
      title: Explore λ
      python_name: napari_congeal.widgets:ExploreWidget
    - id: napari-congeal.points
      title: Align points
      python_name: napari_congeal.widgets:PointsWidget
    - id: napari-congeal.read
      title: Open a saved alignment
      python_name: napari_congeal.plugin.files:get_reader
  readers:
    - {command: napari-congeal.read, filename_patterns: ["*.congeal"]}
  sample_data:
    - {key: drifting_micrograph, display_name: Drifting micrograph (simulated), command: napari-congeal.drifting_micrograph}
    - {key: digits, display_name: Handwritten digits, command: napari-congeal.digits}
    - {key: faces, display_name: Faces, command: napari-congeal.faces}
  menus:
    napari/layers/register:
      - command: napari-congeal.align
      - command: napari-congeal.apply
      - command: napari-congeal.points
  widgets:
    - {display_name: Align stack, command: napari-congeal.align}
    - {display_name: Apply alignment, command: napari-congeal.apply}
    - {display_name: Shape-intensity model, command: napari-congeal.model}
    - {display_name: Explore λ, command: napari-congeal.explore}
    - {display_name: Align points, command: napari-congeal.points}
