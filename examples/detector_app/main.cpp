// Finds objects in an image with a YOLO detector that was converted with `--port-names numbered`.
//
// Usage: detect MODEL.param MODEL.bin IMAGE.ppm SIDE [LEAST_SCORE]
// It prints a line for each object: class, score, left, top, right and bottom.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include <net.h>

struct Image {
    int width = 0, height = 0;
    std::vector<unsigned char> rgb;
};

struct Object {
    int label;
    float score, left, top, right, bottom;
};

// A binary PPM needs no library. On Android, ncnn::Mat::from_android_bitmap_resize takes the place of this.
static bool read_ppm(const char* path, Image& image) {
    std::ifstream file(path, std::ios::binary);
    std::string magic, comment;
    int greatest = 0;
    file >> magic;
    for (int* number : {&image.width, &image.height, &greatest}) {
        while ((file >> std::ws).peek() == '#') std::getline(file, comment);
        file >> *number;
    }
    const auto [shorter, longer] = std::minmax(image.width, image.height);
    if (!file || magic != "P6" || greatest != 255 || shorter < 1 || longer > 16384) return false;
    image.rgb.resize(size_t(image.width) * image.height * 3);
    return bool(file.ignore().read(reinterpret_cast<char*>(image.rgb.data()), image.rgb.size()));
}

static float overlap(const Object& a, const Object& b) {
    const float width = std::max(0.f, std::min(a.right, b.right) - std::max(a.left, b.left));
    const float height = std::max(0.f, std::min(a.bottom, b.bottom) - std::max(a.top, b.top));
    const float areas = (a.right - a.left) * (a.bottom - a.top) + (b.right - b.left) * (b.bottom - b.top);
    return width * height / (areas - width * height);
}

static bool detect(const ncnn::Net& net, const Image& image, int side, float least_score, std::vector<Object>& kept) {
    // As in training: the image keeps its proportions, lies in the middle of a grey square, and goes from 0 to 1.
    const float scale = float(side) / std::max(image.width, image.height);
    const int width = std::max(1L, std::lround(image.width * scale));
    const int height = std::max(1L, std::lround(image.height * scale));
    const int left = (side - width) / 2, top = (side - height) / 2;
    const ncnn::Mat scaled = ncnn::Mat::from_pixels_resize(
        image.rgb.data(), ncnn::Mat::PIXEL_RGB, image.width, image.height, width, height);
    ncnn::Mat input, head;
    ncnn::copy_make_border(scaled, input, top, side - height - top, left, side - width - left, ncnn::BORDER_CONSTANT, 114);
    const float norm[] = {1 / 255.f, 1 / 255.f, 1 / 255.f};
    input.substract_mean_normalize(nullptr, norm);

    ncnn::Extractor extractor = net.create_extractor();
    if (extractor.input("in0", input) || extractor.extract("out0", head) || head.dims != 2 || head.h < 5) return false;

    // Each column of the head has the centre and the size of a box, and then a score for each class.
    std::vector<Object> candidates;
    for (int column = 0; column < head.w; column++) {
        const auto at = [&](int row) { return head.row(row)[column]; };
        int best = 4;
        for (int row = 5; row < head.h; row++) best = at(row) > at(best) ? row : best;
        if (at(best) < least_score) continue;
        const float x = (at(0) - left) / scale, y = (at(1) - top) / scale, w = at(2) / scale / 2, h = at(3) / scale / 2;
        candidates.push_back({best - 4, at(best), x - w, y - h, x + w, y + h});
    }
    std::stable_sort(candidates.begin(), candidates.end(), [](auto& a, auto& b) { return a.score > b.score; });
    for (const Object& object : candidates) {
        const auto hides = [&](auto& better) { return better.label == object.label && overlap(better, object) > 0.7f; };
        if (std::none_of(kept.begin(), kept.end(), hides)) kept.push_back(object);
    }
    for (Object& each : kept) {
        for (float* x : {&each.left, &each.right}) *x = std::clamp(*x, 0.f, float(image.width));
        for (float* y : {&each.top, &each.bottom}) *y = std::clamp(*y, 0.f, float(image.height));
    }
    return true;
}

static int fail(const char* message) {
    std::fprintf(stderr, "%s\n", message);
    return 1;
}

int main(int count, char** words) {
    if (count < 5 || std::atoi(words[4]) < 1) return fail("usage: detect MODEL.param MODEL.bin IMAGE.ppm SIDE [LEAST_SCORE]");
    ncnn::Net net;  // on Android, these two also take an AAssetManager and the name of an asset
    if (net.load_param(words[1]) || net.load_model(words[2])) return fail("cannot load the model");
    Image image;
    if (!read_ppm(words[3], image)) return fail("cannot read the image; save it as a binary PPM with 8 bits");
    std::vector<Object> objects;
    if (!detect(net, image, std::atoi(words[4]), count > 5 ? std::atof(words[5]) : 0.25f, objects))
        return fail("the model is no detector from in0 to out0");
    for (const Object& each : objects)
        std::printf("%d %.6g %.1f %.1f %.1f %.1f\n", each.label, each.score, each.left, each.top, each.right, each.bottom);
}
