// Every kernel, under the name by which a plan launches it.
#include "attention.h"
#include "handler.h"
#include "routing.h"
#include "sampler.h"
#include "stream_product.h"
#include "tiled_product.h"

namespace farstage {

// A product's name ends with the most lines that one of its tiles has.
template <class Decoder>
void add_products(Catalogue& kernels, const std::string& decoder) {
  kernels["product_" + decoder + "_8"] = start<StreamProduct<Decoder, 1>>;
  kernels["product_" + decoder + "_32"] = start<StreamProduct<Decoder, 4>>;
  kernels["product_" + decoder + "_64"] = start<TiledProduct<Decoder>>;
}

const Catalogue& catalogue() {
  static const Catalogue all = [] {
    Catalogue kernels = {
        {"prepare_lines", start<PrepareLines>},
        {"route_1", start<Route<1, 1>>},
        {"route_8", start<Route<8, 4>>},
        {"group_picks", start<GroupPicks>},
        {"mix_experts", start<MixExperts>},
        {"plan_attention", start<PlanAttention>},
        {"store_grouped", start<StoreGrouped>},
        {"store_latent", start<StoreLatent>},
        {"attend_64", start<Attend<64, 64, 1>>},
        {"attend_128", start<Attend<128, 128, 1>>},
        {"attend_576", start<Attend<576, 512, 4>>},
        {"merge_shares", start<MergeShares>},
        {"move_slots", start<MoveSlots>},
        {"sample", start<Sample>},
    };
    add_products<Bfloat16Decoder>(kernels, "bfloat16");
    add_products<Float16Decoder>(kernels, "float16");
    add_products<Fp8Decoder>(kernels, "fp8");
    add_products<Int8Decoder>(kernels, "integer8");
    add_products<SmallIntDecoder<6, Factors<2>>>(kernels, "integer6");
    add_products<SmallIntDecoder<5, Factors<1>>>(kernels, "integer5");
    add_products<SmallIntDecoder<4, Factors<1>>>(kernels, "integer4");
    add_products<SmallIntDecoder<3, Factors<2>>>(kernels, "integer3");
    add_products<SmallIntDecoder<2, NibbleFactors>>(kernels, "integer2");
    add_products<TableDecoder>(kernels, "table");
    add_products<GridDecoder<4>>(kernels, "grid4");
    add_products<GridDecoder<8>>(kernels, "grid8");
    return kernels;
  }();
  return all;
}

}  // namespace farstage
