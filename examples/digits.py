"""Writes the handwritten digits that scikit-learn ships into digits/train and digits/test, as people keep images.

They are from the UCI set "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (CC BY 4.0).
"""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

digits = load_digits()
for split, rows in (("train", range(200)), ("test", range(len(digits.target) - 100, len(digits.target)))):
    folder = Path("digits", split)
    folder.mkdir(parents=True, exist_ok=True)
    for row in rows:
        Image.fromarray(np.uint8(255 - digits.images[row] * 255 / 16)).save(folder / f"{row}.png")
    lines = [f"{row}.png,Which digit is this?,{digits.target[row]}\n" for row in rows]
    (folder / "metadata.csv").write_text("file_name,question,answer\n" + "".join(lines))
