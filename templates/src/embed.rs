//! Unpacks a token's row of the embedding table, with any number of threads.

use kernels_ir::layout::{Coding, Field, FloatType, LINE_BYTES, Layout, SPAN, Scale, TILE_ROWS, padded};
use kernels_ir::picks::{PICK_WORDS, TOKEN};
use kernels_ir::{Builder, Float, Int, Pointer};

use crate::ops::{Embed, Rows, Tokens};
use crate::step::StepTable;
use crate::{codebook, scale};

pub(crate) fn picked_token<'k>(k: &'k Builder, rows: Rows, row: Int<'k>) -> Int<'k> {
    k.buffer("picks", 4 * rows.capacity * PICK_WORDS).at(row * PICK_WORDS + TOKEN).int()
}

impl Embed {
    /// Returns the row of `out`. The workgroup's threads share it, and `thread` is this one.
    pub(crate) fn unpack<'k>(&self, k: &'k Builder, row: Int<'k>, thread: Int<'k>) -> Pointer<'k> {
        let &Self { rows, layout, vocabulary, width, tokens, .. } = self;
        let token = if tokens == Tokens::Table { StepTable::new(k).row(row).token } else { picked_token(k, rows, row) };
        let (token, tile_bytes) = (token.min(vocabulary - 1), layout.tile_bytes(width));
        let tile = match tokens {
            Tokens::Fetched => k.buffer("weights", rows.capacity * tile_bytes) + row * tile_bytes,
            _ => k.buffer("weights", layout.matrix_bytes(vocabulary, width)) + token / TILE_ROWS * tile_bytes,
        };
        let out = k.buffer("out", 4 * rows.capacity * padded(width)).at(row * padded(width));
        let (lane, threads) = (token % TILE_ROWS, k.shape().threads as usize);
        match layout {
            Layout::Float(float) => k.repeat(thread, padded(width), threads, |col| {
                let weight = read_float(float, tile + (col.min(width - 1) * TILE_ROWS + lane) * float.bytes());
                out.at(col).set_float(col.below(width).select(weight, 0.0));
            }),
            Layout::Coded(coding) => k.repeat(thread, padded(width) / SPAN, threads, |span| {
                unpack_span(k, coding, tile, lane, span, out.at(span * SPAN));
            }),
        }
        out
    }
}

fn read_float(float: FloatType, at: Pointer<'_>) -> Float<'_> {
    match float {
        FloatType::F32 => at.float(),
        FloatType::F16 => at.half().half_to_float(),
        FloatType::Bf16 => (at.half() << 16).bits_to_float(),
    }
}

fn unpack_span<'k>(k: &'k Builder, coding: Coding, tile: Pointer<'k>, lane: Int<'k>, span: Int<'k>, out: Pointer<'k>) {
    let (planes, zero) = (coding.planes(), usize::from(coding.zero()));
    let block = tile + coding.header_bytes() + span / coding.block_spans() * planes.block_bytes;
    let (span, at) = (span % coding.block_spans(), block + planes.scales + lane * coding.scale().bytes());
    let bits = if coding.scale() == Scale::Exponent { at.byte() } else { at.half() };
    let factor = (coding.header_bytes() > 0).then(|| tile.at(lane).float());
    let scales = [0, 1].map(|half| scale::widen(coding, bits, half, factor));
    let minimum =
        if coding.minimums { (block + planes.minimums + lane * 2).half().half_to_float() } else { k.float(0.0) };
    if let Some(book) = coding.codebook() {
        let [points] = codebook::Span::of_rows(book, &codebook::load::<1>(book, block, span, lane), span);
        for (quad, bytes) in points.quads(k).into_iter().enumerate() {
            let scale = points.scale(scales[0], quad * 4 / usize::from(coding.group));
            (out + quad * 16).set_floats([0, 1, 2, 3].map(|index| scale * (bytes.byte(index) - zero).to_float()));
        }
        return;
    }
    k.repeat(0, SPAN / 4, 1, |quad| {
        let (mut scale, mut minimum) = (quad.below(4).select(scales[0], scales[1]), minimum);
        if coding.two_level {
            let group = block + (span * SPAN + quad * 4) / usize::from(coding.group) * TILE_ROWS + lane;
            scale = scale * (group + planes.group_scales).byte().signed_byte(0).to_float();
            if coding.minimums {
                minimum = minimum * (group + planes.group_minimums).byte().to_float();
            }
        }
        let bits = |field: Field| {
            let line = block + field.offset + span * field.span_bytes() + quad % field.bits * LINE_BYTES;
            let mask = u32::from_le_bytes([field.mask(); 4]) as usize;
            ((line.at(lane).int() >> (quad / field.bits * field.bits)) & mask) << field.shift
        };
        let codes = planes.high.map_or_else(|| bits(planes.low), |high| bits(planes.low) | bits(high));
        let bytes = if coding.has_table() { codes.look_up(coding.table()) } else { codes };
        out.at(quad * 4).set_floats([0, 1, 2, 3].map(|index| scale * (bytes.byte(index) - zero).to_float() + minimum));
    });
}
