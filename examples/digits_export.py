"""Export the digits network's training step, its classifier and its data for c/train_digits."""

import argparse
from pathlib import Path

import numpy as np
from digits_popart import first_weights, inference_session, shuffled_digits, training_session

import popart
import tremula

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder

random = np.random.default_rng(0)
images, labels = shuffled_digits(random)
weights = first_weights(random)
device = popart.DeviceManager().acquireAvailableDevice(1)
tremula.export(training_session(weights, 1, device)[0], folder / "step", name="step")
tremula.export(inference_session(weights, 1, device)[0], folder / "classifier", name="classifier")
np.savetxt(folder / "digits.txt", np.c_[labels, images.reshape(len(images), -1)], "%g")
