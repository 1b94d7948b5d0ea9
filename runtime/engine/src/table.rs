//! Checks a step's rows, and writes them as the step table.
//!
//! Kernels trust the table, so these checks are what keeps them inside their buffers.

use artifact::Duty;
use kernels_ir::table::{self, MAX_WANTED, PAGE_TOKENS};

use crate::{Limits, Row};

/// See [`table::SPOT_WORDS`]. All but the turn are below 2^16.
#[derive(Clone, Copy)]
pub(crate) struct Spot {
    pub sight: [usize; 2],
    pub turn: usize,
    pub cell: [usize; 2],
    pub shape: [usize; 2],
}

/// Adds the spots of rows from this position on, before their list of pages.
fn add_spots(words: &mut Vec<u32>, position: u32, spots: impl Iterator<Item = Spot>) {
    let origin = (words.len() as u32).wrapping_sub(position.wrapping_mul(table::SPOT_WORDS as u32));
    for Spot { sight, turn, cell, shape } in spots {
        let (mut own, halves) = ([0; table::SPOT_WORDS], |[low, high]: [usize; 2]| (low | (high << 16)) as u32);
        (own[table::SIGHT], own[table::TURN]) = (halves(sight), turn as u32);
        (own[table::CELL], own[table::SHAPE]) = (halves(cell), halves(shape));
        words.extend(own);
    }
    words.push(origin);
}

/// For an encoder's wave from the `first` of all these tokens and spots. They lie in its pages in order.
pub(crate) fn of_wave(all: &[(u32, Spot)], first: usize, duty: &Duty) -> Vec<u32> {
    let rows = &all[first..all.len().min(first + duty.wave_rows)];
    let mut words = vec![0; table::ROWS + rows.len() * table::ROW_WORDS];
    (words[table::ROW_COUNT], words[table::WANTED_COUNT]) = (rows.len() as u32, (rows.len() / duty.group()) as u32);
    add_spots(&mut words, first as u32, rows.iter().map(|&(_, spot)| spot));
    let list_start = words.len() as u32;
    for ((fields, &(token, _)), position) in
        words[table::ROWS..].chunks_mut(table::ROW_WORDS).zip(rows).zip(first as u32..)
    {
        (fields[table::TOKEN], fields[table::POSITION], fields[table::PAGE_LIST]) = (token, position, list_start);
    }
    words.extend(0..all.len().div_ceil(PAGE_TOKENS) as u32);
    words
}

pub(crate) fn to_bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// There is a spot for each row, if the program has an encoder.
pub(crate) fn encode(rows: &[Row], pages: &[&[u32]], limits: &Limits, spots: &[Spot]) -> Result<Vec<u32>, String> {
    let follows = |pair: &[Row]| {
        pair[0].sequence == pair[1].sequence && pair[0].position.checked_add(1) == Some(pair[1].position)
    };
    if rows.is_empty() || rows.len() > limits.long_rows {
        return Err(format!("a step takes 1 to {} rows, not {}", limits.long_rows, rows.len()));
    }
    if rows.len() > limits.decode_rows && !rows.windows(2).all(follows) {
        return Err(format!("a step of over {} rows takes consecutive positions of one sequence", limits.decode_rows));
    }
    let mut words = vec![0; table::ROWS + rows.len() * table::ROW_WORDS];
    words[table::ROW_COUNT] = rows.len() as u32;
    let mut first = 0;
    for run in rows.chunk_by(|a, b| follows(&[*a, *b])) {
        let Row { sequence, position, .. } = run[run.len() - 1];
        if rows[..first].iter().any(|row| row.sequence == sequence) {
            return Err("the rows of a sequence must be adjacent, at consecutive positions".into());
        }
        if limits.slots > 0 && sequence >= limits.slots {
            return Err(format!("this model has state for {} sequences; raise --parallel", limits.slots));
        }
        if position as usize >= limits.context {
            let (tokens, context) = (u64::from(position) + 1, limits.context);
            return Err(format!("{tokens} tokens do not fit in a context of {context}; use fewer, or raise --ctx"));
        }
        let list = pages.get(sequence).and_then(|list| list.get(..=position as usize / limits.page_tokens));
        let list = list.filter(|list| list.iter().all(|&page| (page as usize) < limits.pages));
        let list = list.ok_or_else(|| format!("sequence {sequence} lacks pages for position {position}"))?;
        if let Some(spots) = spots.get(first..first + run.len()) {
            add_spots(&mut words, run[0].position, spots.iter().copied());
        }
        for (index, row) in (first..).zip(run) {
            if row.token as usize >= limits.vocabulary {
                return Err(format!("there is no token {}; this model's are below {}", row.token, limits.vocabulary));
            }
            let list_start = words.len() as u32;
            let fields = &mut words[table::ROWS + index * table::ROW_WORDS..];
            (fields[table::TOKEN], fields[table::POSITION]) = (row.token, row.position);
            (fields[table::PAGE_LIST], fields[table::SEQUENCE]) = (list_start, sequence as u32);
        }
        words.extend(list);
        let certain = run.iter().position(|row| row.wants_logits).map_or(run.len(), |wanted| wanted + 1);
        hold_back(&mut words, first + certain..first + run.len());
        first += run.len();
    }
    Ok(words)
}

/// Lets these rows be taken back, if the step is one of decoding.
pub(crate) fn hold_back(words: &mut [u32], rows: impl Iterator<Item = usize>) {
    words[table::TENTATIVE] |= rows.take_while(|&row| row < MAX_WANTED).map(|row| 1 << row).sum::<u32>();
}

/// The table of a run of the rows, or nothing if the step ends before them.
pub(crate) fn narrowed(words: &[u32], first: usize, capacity: usize) -> Option<Vec<u32>> {
    let count = (words[table::ROW_COUNT] as usize).saturating_sub(first).min(capacity);
    let (mut narrowed, start) = (words.to_vec(), table::ROWS + first * table::ROW_WORDS);
    narrowed[table::ROWS..][..count * table::ROW_WORDS]
        .copy_from_slice(words.get(start..start + count * table::ROW_WORDS)?);
    narrowed[table::ROW_COUNT] = count as u32;
    (count > 0).then_some(narrowed)
}

/// Names the rows whose logits the next head computes.
pub(crate) fn want(words: &mut [u32], rows: &[usize]) {
    words[table::WANTED_COUNT] = rows.len() as u32;
    words[table::WANTED_ROWS..][..MAX_WANTED].iter_mut().zip(rows).for_each(|(word, &row)| *word = row as u32);
}
