/* Trains the digits network with an exported step, and tests it with an exported classifier.
 * Run it in the folder that digits_export.py wrote. docs/deploying.md has the commands. */
#include <classifier.h>
#include <stdio.h>
#include <stdlib.h>
#include <step.h>
#include <string.h>

enum { DIGITS = 1797, HELD_OUT = 357, PIXELS = 64, CLASSES = 10, BATCH = 32, EPOCHS = 20 };
static const double LEARNING_RATE = 0.005, EXPECTED_ACCURACY = 0.97;

typedef struct {
  float label, pixels[PIXELS];
} digit;

static void check(int has_failed, const char *why) {
  if (!has_failed) return;
  fprintf(stderr, "%s\n", why);
  exit(1);
}

#define STEP(call) (step_##call ? check(1, step_error()) : (void)0)
#define CLASSIFIER(call) (classifier_##call ? check(1, classifier_error()) : (void)0)

static void read_digits(digit *digits) {
  FILE *file = fopen("digits.txt", "r");
  check(!file, "cannot open digits.txt");
  for (digit *each = digits; each < digits + DIGITS; each++)
    for (int i = -1; i < PIXELS; i++)
      check(fscanf(file, "%f", i < 0 ? &each->label : &each->pixels[i]) != 1,
            "digits.txt is short");
  fclose(file);
}

static void shuffle(digit *digits, int count) {
  for (int i = count - 1; i > 0; i--) {
    digit *other = &digits[lrand48() % (i + 1)], held = *other;
    *other = digits[i];
    digits[i] = held;
  }
}

static float train_epoch(step_model *step, const digit *digits, int batches) {
  float images[BATCH][PIXELS], loss, total = 0;
  int32_t labels[BATCH];
  for (int batch = 0; batch < batches; batch++) {
    for (int i = 0; i < BATCH; i++, digits++) {
      memcpy(images[i], digits->pixels, sizeof images[i]);
      labels[i] = (int32_t)digits->label;
    }
    STEP(run(step, images[0], labels, &loss));
    total += loss;
  }
  return total / (float)batches;
}

static double accuracy_of(step_model *step, const digit *digits, int count) {
  classifier_model *classifier;
  CLASSIFIER(
      open_from("classifier/classifier.safetensors", 0, step_find_weight, step, &classifier));
  int right = 0;
  for (const digit *each = digits; each < digits + count; each++) {
    float scores[CLASSES];
    CLASSIFIER(run(classifier, each->pixels, scores));
    int best = 0;
    for (int i = 1; i < CLASSES; i++)
      if (scores[i] > scores[best]) best = i;
    right += best == (int)each->label;
  }
  classifier_close(classifier);
  return (double)right / count;
}

int main(void) {
  static digit digits[DIGITS];
  read_digits(digits);

  step_model *step;
  STEP(open("step/step.safetensors", 0, &step));
  for (int epoch = 0; epoch < EPOCHS; epoch++) {
    shuffle(digits + HELD_OUT, DIGITS - HELD_OUT);
    STEP(set_learning_rate(step, -1, LEARNING_RATE * (EPOCHS - epoch) / EPOCHS));
    float loss = train_epoch(step, digits + HELD_OUT, (DIGITS - HELD_OUT) / BATCH);
    printf("Epoch %d: loss %.4f\n", epoch + 1, loss);
  }
  STEP(save(step, "trained.safetensors"));

  double accuracy = accuracy_of(step, digits, HELD_OUT);
  printf("Accuracy on %d held-out digits: %.1f%%\n", HELD_OUT, 100 * accuracy);
  step_close(step);
  return accuracy < EXPECTED_ACCURACY;
}
