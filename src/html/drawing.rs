//! Draws a graph in layers, from the inputs down.

use super::{colour, escaped, tag};
use superopt_graph::Graph;
use superopt_graph::graph::ValueId;

const MOST_NODES: usize = 600;
const BOX: [usize; 2] = [168, 40];
const PITCH: [usize; 2] = [188, 70];
const LONGEST_LABEL: usize = 24;

#[derive(Clone, Default)]
struct Box {
    /// The operator, or what kind of input it is. Empty if it is not drawn.
    role: &'static str,
    operands: Vec<usize>,
    kernel: Option<usize>,
    layer: usize,
    x: usize,
}

fn shortened(text: &str) -> String {
    let dots = text.chars().nth(LONGEST_LABEL).map(|_| '…');
    escaped(&String::from_iter(text.chars().take(LONGEST_LABEL - usize::from(dots.is_some())).chain(dots)))
}

/// A node that `kernel_of` does not know was inlined, and has the colour of its first reader.
fn laid_out(graph: &Graph, kernel_of: impl Fn(&str) -> Option<usize>) -> Vec<Box> {
    let mut boxes = vec![Box::default(); graph.values().len()];
    for node in graph.nodes().iter().take(MOST_NODES) {
        let operands: Vec<usize> = node.operands.iter().filter_map(|own| Some(own.value()?.0 as usize)).collect();
        let layer = 1 + operands.iter().map(|&own| boxes[own].layer).max().unwrap_or(0);
        let kernel = kernel_of(&graph.value(node.value).name);
        boxes[node.value.0 as usize] = Box { role: node.op.name(), operands, kernel, layer, x: 0 };
    }
    let mut readers = vec![Vec::new(); boxes.len()];
    boxes.iter().enumerate().for_each(|(at, own)| own.operands.iter().for_each(|&operand| readers[operand].push(at)));
    for at in (0..boxes.len()).rev() {
        let inherited = readers[at].iter().find_map(|&reader| boxes[reader].kernel);
        boxes[at].kernel = boxes[at].kernel.or(inherited).filter(|_| !boxes[at].role.is_empty());
    }
    for (count, input) in graph.inputs().iter().enumerate() {
        let at = input.value.0 as usize;
        let layer = readers[at].iter().map(|&reader| boxes[reader].layer - 1).min();
        if layer.is_some() || (count < MOST_NODES && graph.nodes().len() <= MOST_NODES) {
            let role = if input.constant { "const" } else { "input" };
            boxes[at] = Box { role, layer: layer.unwrap_or(0), ..Box::default() };
        }
    }
    // Each box goes below the middle of its operands, or as near as its neighbours let it. Inputs come last.
    for layer in 0..=boxes.iter().map(|own| own.layer).max().unwrap_or(0) {
        let middle =
            |own: &Box| own.operands.iter().map(|&at| boxes[at].x).sum::<usize>().checked_div(own.operands.len());
        let members = boxes.iter().enumerate().filter(|(_, own)| own.layer == layer && !own.role.is_empty());
        let mut members: Vec<_> = members.map(|(at, own)| (middle(own), at)).collect();
        members.sort_by_key(|&(middle, _)| (middle.is_none(), middle));
        let mut free = 0;
        for (middle, at) in members {
            boxes[at].x = middle.unwrap_or(0).max(free);
            free = boxes[at].x + PITCH[0];
        }
    }
    boxes
}

pub fn drawing(graph: &Graph, kernel_of: impl Fn(&str) -> Option<usize>) -> String {
    let boxes = laid_out(graph, kernel_of);
    let ([width, height], top) = (BOX, |own: &Box| own.layer * PITCH[1]);
    let (mut edges, mut nodes, mut size) = (String::new(), String::new(), [0, 0]);
    for (at, own) in boxes.iter().enumerate().filter(|(_, own)| !own.role.is_empty()) {
        let (handle, x, y) = (ValueId(at as u32), own.x, top(own));
        for from in own.operands.iter().map(|&operand| &boxes[operand]) {
            let ([x1, x2], y1) = ([from.x, x].map(|x| x + width / 2), top(from) + height);
            // An edge that passes layers swings out to the left of their boxes.
            let [c1, c2] =
                if from.layer + 1 < own.layer { [from.x.min(x) as i64 - 50; 2] } else { [x1, x2].map(|x| x as i64) };
            edges += &format!("<path class=\"edge\" d=\"M{x1} {y1}C{c1} {} {c2} {} {x2} {y}\"/>\n", y1 + 20, y - 20);
        }
        let value = graph.value(handle);
        let kind = format!("{}{}", value.dtype, graph.shape_json(handle).replace([' ', '"'], ""));
        let place = own.kernel.map_or(String::new(), |kernel| format!(", in kernel {}", kernel + 1));
        nodes += &format!(
            "<g class=\"node {}\" transform=\"translate({x} {y})\">{}\
             <rect width=\"{width}\" height=\"{height}\" rx=\"6\" fill=\"var(--paper)\"/>\
             <rect class=\"box{}\" width=\"{width}\" height=\"{height}\" rx=\"6\"/>\
             <text x=\"7\" y=\"17\">{}</text><text class=\"faint\" x=\"7\" y=\"32\">{}</text></g>\n",
            own.kernel.map_or("none".into(), colour),
            tag("title", &format!("{}: {} {kind}{place}", value.name, own.role)),
            if graph.outputs().contains(&handle) { " output" } else { "" },
            shortened(&value.name),
            shortened(&format!("{} {kind}", own.role)),
        );
        size = [size[0].max(x + width + 34), size[1].max(y + height + 8)];
    }
    let [width, height] = size;
    let left_out = graph
        .nodes()
        .len()
        .checked_sub(MOST_NODES + 1)
        .map(|_| format!("Only the first {MOST_NODES} nodes are drawn."));
    format!(
        "<div class=\"wide\"><svg role=\"img\" width=\"{width}\" height=\"{height}\" viewBox=\"-30 -4 {width} {height}\">\n\
         {edges}{nodes}</svg></div>\n{}",
        left_out.map_or(String::new(), |note| tag("p", &note)),
    )
}
