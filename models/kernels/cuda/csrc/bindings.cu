// The handler, and the kernels that every model needs. `products.cu` has those that depend on a format.
#include "attention.h"
#include "copies.h"
#include "delta.h"
#include "fetch.h"
#include "handler.h"
#include "handover.h"
#include "indexer.h"
#include "router.h"
#include "routing.h"
#include "sampler.h"
#include "streams.h"

const farstage::Catalogue& farstage::own_kernels() {
  static const Catalogue kernels = {
      {"copy_words", entry_of<CopyWords>},
      {"move_slots", entry_of<MoveSlots>},
      {"prepare_lines", entry_of<PrepareLines>},
      {"round_residual", entry_of<RoundResidual>},
      {"score_experts_1x2", entry_of<ScoreExperts<1, 2>>},
      {"score_experts_8x2", entry_of<ScoreExperts<8, 2>>},
      {"score_experts_8x8", entry_of<ScoreExperts<8, 8>>},
      {"pick_experts", entry_of<PickExperts>},
      {"group_picks", entry_of<GroupPicks>},
      {"mix_experts", entry_of<MixExperts>},
      {"post_rows", entry_of<PostRows>},
      {"collect_rows", entry_of<CollectRows>},
      {"fetch_experts", entry_of<FetchExperts>},
      {"plan_attention", entry_of<PlanAttention>},
      {"store_grouped", entry_of<StoreGrouped<1>>},
      {"store_grouped_wide", entry_of<StoreGrouped<2>>},
      {"store_latent", entry_of<StoreLatent>},
      {"store_index", entry_of<StoreIndex>},
      {"pool_index", entry_of<PoolIndex>},
      {"score_index", entry_of<ScoreIndex>},
      {"pick_blocks", entry_of<PickBlocks>},
      {"attend_64", entry_of<Attend<64, 64, 1, false>>},
      {"attend_128", entry_of<Attend<128, 128, 1, false>>},
      {"attend_256", entry_of<Attend<256, 256, 2, false>>},
      {"attend_576", entry_of<Attend<576, 512, 4, false>>},
      {"attend_share_64", entry_of<Attend<64, 64, 1, true>>},
      {"attend_share_128", entry_of<Attend<128, 128, 1, true>>},
      {"attend_share_256", entry_of<Attend<256, 256, 2, true>>},
      {"attend_share_576", entry_of<Attend<576, 512, 4, true>>},
      {"merge_shares", entry_of<MergeShares>},
      {"delta_rule", entry_of<DeltaRule>},
      {"gate", entry_of<Gate>},
      {"read_streams", entry_of<ReadStreams>},
      {"write_streams", entry_of<WriteStreams>},
      {"sample", entry_of<Sample>},
  };
  return kernels;
}
