"""The detector's input: image files, COCO annotations, augmentation and loaders."""
