// The products in one format, which `format.h` takes from the compiler's flags. Each format is a library of its own.
#include "catalogue.h"
#include "row_products.h"
#include "stream_product.h"
#include "tiled_product.h"

const farstage::Catalogue& farstage::own_kernels() {
  static const Catalogue kernels = {
      {"product_1", entry_of<RowProduct>},  // The number is the most lines that a tile has.
      {"product_8", entry_of<StreamProduct<1>>},
      {"product_32", entry_of<StreamProduct<4>>},
      {"product_64", entry_of<TiledProduct>},
      {"experts_up", entry_of<ExpertsUp>},
      {"experts_down", entry_of<ExpertsDown>},
  };
  return kernels;
}
