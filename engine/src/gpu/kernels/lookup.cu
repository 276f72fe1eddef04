// From a micro-batch's keys to the model's inputs. A key is the index of a row in `Params::rows`.
//
// A micro-batch is the matrix `[keys, values, labels, weight] × columns`. The columns past its examples repeat the last.

constexpr int LABEL_START = FIELD_COUNT + VALUE_COUNT, WEIGHT_INDEX = LABEL_START + LABEL_COUNT;
constexpr int EMBEDDING_DIM = ROW_WIDTH - 1, VALUE_START = FIELD_COUNT * EMBEDDING_DIM;

DEVICE u32* get_batch_matrix(const Params& p, const BatchHeader& header) {
  return p.columns + u64(header.column_offset) * (WEIGHT_INDEX + 1);
}

DEVICE float read_batch_value(const Params& p, int row_index, int e) {
  return to_float(get_batch_matrix(p, get_header(p))[row_index * get_column_count(p) + e]);
}

// This and the next two match `Targets` in batch.rs. A label that is NaN is missing.
DEVICE float get_main_weight(const Params& p, int e) {
  const float label = read_batch_value(p, LABEL_START, e);
  return select_value(label == label, read_batch_value(p, WEIGHT_INDEX, e), 0.0f);
}

DEVICE float compute_main_loss(const Params& p, int e, float logit) {
  const float label = read_batch_value(p, LABEL_START, e), weight = read_batch_value(p, WEIGHT_INDEX, e);
  return select_value(label == label, weight * compute_logloss(logit + get_header(p).logit_offset, label), 0.0f);
}

DEVICE float compute_loss_gradient(const Params& p, int label_index, int e, float logit) {
  const float label = read_batch_value(p, LABEL_START + label_index, e), weight = read_batch_value(p, WEIGHT_INDEX, e);
  return select_value(label == label, weight * (apply_sigmoid(logit + get_header(p).logit_offset) - label), 0.0f);
}

// The row of the input matrix that holds a position of a field's table row.
DEVICE int get_input_index(int field, int position) {
  return position == 0 ? VALUE_START + VALUE_COUNT + field : field * EMBEDDING_DIM + position - 1;
}

#if IS_RESIDENT
// Rounds as a value does on its way between a worker and a shard.
DEVICE float round_to_wire(float value) {
  WIRE_TYPE rounded;
  store_value(rounded, value);
  return load_value(rounded);
}

DEVICE void load_row(const Params& p, u32 key, float* row) {
  read_row(p.rows + u64(key) * RECORD_LEN, p.lr_prefix_sums, get_header(p).step, row);
  UNROLL for (int i = 0; i < ROW_WIDTH; ++i) row[i] = round_to_wire(row[i]);
}
#else
DEVICE void load_row(const Params& p, u32 key, float* row) {
  UNROLL for (int i = 0; i < ROW_WIDTH; ++i) row[i] = p.rows[u64(key) * ROW_WIDTH + i];
}
#endif

// A thread for each key and each value.
DEVICE void gather_inputs(const Params& p, Block block, float* inputs) {
  const u32 column_count = get_column_count(p);
  FOR_EACH_INDEX(index, LABEL_START * column_count) {
    const u32 field = index / column_count, e = index % column_count, word = get_batch_matrix(p, get_header(p))[index];
    if (field >= FIELD_COUNT) {
      inputs[u64(VALUE_START + field - FIELD_COUNT) * column_count + e] = to_float(word);
      continue;
    }
    float row[ROW_WIDTH];
    load_row(p, word, row);
    UNROLL for (int i = 0; i < ROW_WIDTH; ++i) inputs[u64(get_input_index(field, i)) * column_count + e] = row[i];
  }
}
