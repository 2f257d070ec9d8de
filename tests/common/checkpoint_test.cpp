#include "common/checkpoint/checkpoint.h"

#include <gmock/gmock.h>

#include <numeric>

#include "common/checkpoint/export.h"
#include "common/model_config.h"
#include "refusal.h"
#include "support/files.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;

Tensor counting(int64_t count) {
  std::vector<double> values(count);
  std::iota(values.begin(), values.end(), 0);
  return Tensor::from(values, {count}, DType::kF32);
}

TEST(RankFile, NamesEveryFlippedBit) {
  const TempDir folder;
  const fs::path file = write_rank_file(folder.path(), 7, "id", {{"a", counting(5)}, {"b", counting(3)}});
  const std::string sound = read_bytes(file);
  const auto read_all = [&] {
    const RankFile reader(folder.path(), 7, "id");
    EXPECT_EQ(reader.read("a", 5, 0, 5).values(), counting(5).values());
    EXPECT_EQ(reader.read("b", 3, 0, 3).values(), counting(3).values());
  };
  read_all();
  for (size_t bit = 0; bit < 8 * sound.size(); ++bit) {
    std::string bytes = sound;
    bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ 1 << bit % 8);
    folder.write(file.filename(), bytes);
    const size_t from_end = sound.size() - bit / 8;
    const char* tensor = from_end <= 12 ? "tensor b" : from_end <= 32 ? "tensor a" : "";
    ASSERT_THAT(refusal(read_all),
                AllOf(HasSubstr("rank-7.safetensors"), HasSubstr("damaged"), HasSubstr(tensor)))
        << bit;
  }
}

TEST(RankFile, ReadsAnyRangeAndChecksOnlyItsBlocks) {
  constexpr int64_t kCount = 200'000;
  const TempDir folder;
  const fs::path file = write_rank_file(folder.path(), 0, "id", {{"a", counting(kCount)}});
  std::string bytes = read_bytes(file);
  bytes.back() = 1;
  folder.write(file.filename(), bytes);
  const RankFile reader(folder.path(), 0, "id");
  EXPECT_THAT(reader.read("a", kCount, 65'535, 65'538).values(),
              ::testing::ElementsAre(65'535, 65'536, 65'537));
  EXPECT_THAT(refusal([&] { reader.read("a", kCount, 196'608, 196'609); }),
              HasSubstr("elements 196608 to 199999"));
}

TEST(RankFile, OfAnotherRankOrCheckpointIsRefused) {
  const TempDir folder;
  fs::copy_file(write_rank_file(folder.path(), 0, "id", {{"a", counting(2)}}),
                folder.path() / "rank-1.safetensors");
  EXPECT_THAT(refusal([&] { RankFile(folder.path(), 1, "id"); }),
              HasSubstr("not those of this rank and checkpoint"));
  EXPECT_THAT(refusal([&] { RankFile(folder.path(), 0, "other"); }),
              HasSubstr("not those of this rank and checkpoint"));
}

TEST(Manifest, NamesEveryFlippedByte) {
  const TempDir folder;
  const std::string sound = read_bytes(fixture("formats/1/checkpoint/checkpoint.json"));
  for (size_t byte = 0; byte < sound.size(); ++byte) {
    std::string bytes = sound;
    bytes[byte] ^= 1;
    const fs::path file = folder.write("checkpoint.json", bytes);
    ASSERT_THAT(refusal([&] { read_manifest(file); }), HasSubstr("checkpoint.json: damaged")) << byte;
  }
}

TEST(Export, SplitsIntoFilesThatHoldTheSameWeights) {
  const Checkpoint saved(fixture("formats/1/checkpoint"));
  const TempDir folder;
  export_model(saved, folder.path(), DType::kF64, /*file_bytes=*/200);
  EXPECT_TRUE(fs::exists(folder.path() / "model.safetensors.index.json"));
  const ModelSpec model = parse_model_config(open_model(folder.path()).config, "config.json");
  const auto exported = stored_weights(folder.path(), model, 0);
  for (const ParameterSpec& parameter : model.parameters()) {
    const int64_t count = element_count(parameter.shape);
    EXPECT_EQ(exported->read(parameter, 0, count).values(),
              SavedWeights(saved, kWeightKind).read(parameter, 0, count).values());
  }
}

}  // namespace
}  // namespace lockstep::testing
