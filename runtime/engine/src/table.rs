//! Checks a step's rows, and writes them as the step table.
//!
//! Kernels trust the table, so these checks are what keeps them inside their buffers.

use kernels_ir::table::{self, MAX_WANTED};

use crate::{Limits, Row};

pub(crate) fn encode(rows: &[Row], pages: &[&[u32]], limits: &Limits) -> Result<Vec<u32>, String> {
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
