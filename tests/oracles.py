"""Slow, plain versions of the formulas, in float64. They share no code with the product."""

import math

import numpy as np


def normalize_rows(vectors):
    vectors = np.asarray(vectors, np.float64)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


def compute_margin_losses(embeddings, labels, centres, curricular, scale, margins, t):
    """Each row's loss and true cosine."""
    losses, target_cosines = [], []
    for embedding, label, margin in zip(
        normalize_rows(embeddings), labels, np.broadcast_to(margins, len(labels)), strict=True
    ):
        cosines = [max(embedding @ centre for centre in normalize_rows(class_centres)) for class_centres in centres]
        target_cosine = cosines[label]
        shifted = math.cos(math.acos(min(1, max(-1, target_cosine))) + margin)
        logits = [c * (t + c) if curricular and c > shifted else c for c in cosines]
        logits[label] = (
            shifted
            if target_cosine > math.cos(math.pi - margin)
            else target_cosine - margin * math.sin(math.pi - margin)
        )
        losses.append(math.log(sum(math.exp(scale * (logit - logits[label])) for logit in logits)))
        target_cosines.append(target_cosine)
    return np.array(losses), np.array(target_cosines)


def compute_numerical_gradient(function, point, step=1e-6):
    point, gradient = np.array(point, np.float64), np.zeros(np.shape(point))
    for index in np.ndindex(point.shape):
        delta = np.zeros_like(point)
        delta[index] = step
        gradient[index] = (function(point + delta) - function(point - delta)) / (2 * step)
    return gradient


def assert_exact_neighbours(rows, queries, index, k):
    """Equal to brute force, up to ties."""
    cosines = normalize_rows(queries) @ normalize_rows(index).T
    assert rows.shape == (len(queries), min(k, len(index)))
    assert all(len(set(ranked_rows)) == len(ranked_rows) for ranked_rows in rows.tolist())
    np.testing.assert_allclose(np.take_along_axis(cosines, rows, 1), -np.sort(-cosines)[:, :k], atol=2e-6)


def compute_label_similarities(queries, index, labelled, labels):
    def compute_soft_labels(vectors):
        table = np.zeros((len(vectors), max(labels) + 1))
        for row, cosines in enumerate(normalize_rows(vectors) @ normalize_rows(labelled).T):
            for neighbour in sorted(range(len(labelled)), key=lambda neighbour: -cosines[neighbour])[:5]:
                table[row, labels[neighbour]] += cosines[neighbour]
        return table

    return compute_soft_labels(queries) @ compute_soft_labels(index).T


def rank_by_soft_labels(queries, index, labelled, labels, k):
    rankings, all_rows = [], range(len(index))
    for similar, cosines in zip(
        compute_label_similarities(queries, index, labelled, labels),
        normalize_rows(queries) @ normalize_rows(index).T,
        strict=True,
    ):
        listed = sorted(
            (row for row in all_rows if similar[row] > 0), key=lambda row: (-similar[row], -cosines[row], row)
        )
        listed += [row for row in sorted(all_rows, key=lambda row: -cosines[row]) if row not in listed]
        rankings.append(listed[:k])
    return rankings


def compute_average_precision(ranked, relevant):
    total, hits = 0.0, []
    for rank, image in enumerate(ranked[:100], start=1):
        if image in relevant and image not in hits:
            hits.append(image)
            total += len(hits) / rank
    return total / min(len(relevant), 100)


def compute_average_precision_from_hits(hits, relevant_count):
    return compute_average_precision(
        range(len(hits)), {*np.flatnonzero(hits), *range(-1, hits.sum() - relevant_count - 1, -1)}
    )


def evaluate_retrieval(queries, query_labels, query_groups, gallery, labels, groups, threshold=0.0):
    rows = []
    for cosines, label, group in zip(
        normalize_rows(queries) @ normalize_rows(gallery).T, query_labels, query_groups, strict=True
    ):
        ranked = [row for row in np.argsort(-cosines, kind="stable") if (groups[row], labels[row]) != (group, label)]
        relevant = {row for row in ranked if labels[row] == label}
        rows.append(
            {
                "label": label,
                "known": bool(relevant),
                "cosine": cosines[ranked[0]],
                "map@100": compute_average_precision(ranked, relevant) if relevant else None,
                "top1": ranked[0] in relevant,
                "top5": bool(relevant.intersection(ranked[:5])),
            }
        )
    known, new = ([row for row in rows if row["known"] == flag] for flag in (True, False))
    scores = {name: np.mean([row[name] for row in known]) for name in ("map@100", "top1", "top5")}
    correct_count, scores["gap"] = 0, 0.0
    for rank, row in enumerate(sorted(rows, key=lambda row: -row["cosine"]), start=1):
        correct_count += row["top1"]
        scores["gap"] += row["top1"] * correct_count / rank / len(known)

    def compute_balanced_accuracy(rows, is_correct):
        names = {row["label"] for row in rows}
        return np.mean([np.mean([is_correct(row) for row in rows if row["label"] == name]) for name in names])

    if new:
        known_accuracy = compute_balanced_accuracy(known, lambda row: row["top1"] and row["cosine"] > threshold)
        scores["open_set"] = math.sqrt(
            known_accuracy * compute_balanced_accuracy(new, lambda row: row["cosine"] <= threshold)
        )
    return scores, len(known)


def identify_query(query, gallery, labels, threshold, centre_weight=0.0):
    cosines, best = normalize_rows(gallery) @ normalize_rows(query), {}
    for rank, row in enumerate(np.argsort(-cosines)):
        if rank >= 100 and len(best) >= 5:
            break
        centre = normalize_rows(
            np.mean(
                [normalize_rows(vector) for vector, label in zip(gallery, labels, strict=True) if label == labels[row]],
                axis=0,
            )
        )
        best.setdefault(
            labels[row], (1 - centre_weight) * cosines[row] + centre_weight * centre @ normalize_rows(query)
        )
    ranked = sorted(best, key=lambda label: -best[label])
    above = [label for label in ranked if best[label] > threshold]
    return [*above, "new_individual", *ranked[len(above) :]][:5]


def compute_diffusion_scores(queries, index):
    """Every score of `--rerank diffusion`, from docs/reranking.md, with dense matrices."""
    queries, index, count = normalize_rows(queries), normalize_rows(index), len(index)

    def find_neighbours(vectors, k):
        cosines = vectors @ vectors.T - 9 * np.eye(count)
        return cosines, cosines >= np.sort(cosines)[:, [-k]]

    _, is_near = find_neighbours(index, 5)
    differences = np.array([index[a] - index[b] for a, b in np.argwhere(is_near & is_near.T)])
    variances, directions = np.linalg.eigh(differences.T @ differences)
    matrix = directions / np.sqrt(variances + 0.6 * (variances**2).sum() / variances.sum())
    queries, index = (normalize_rows((each - index.mean(axis=0)) @ matrix) for each in (queries, index))

    cosines, is_near = find_neighbours(index, 15)
    ranked = np.sort(cosines)[:, ::-1]
    local_means, temperature = ranked[:, :3].mean(axis=1), 0.25 * np.median(1 - ranked[:, 0])
    weights = np.exp((cosines - (local_means[:, None] + local_means) / 2) / temperature)
    edges = weights * np.select([is_near & is_near.T, is_near | is_near.T], [1, 0.2], 0)
    step = 0.9 * edges / np.sqrt(np.outer(edges.sum(1) + 0.1, edges.sum(1) + 0.1))

    cosines = queries @ index.T
    query_local_means = np.sort(cosines)[:, -3:].mean(axis=1)
    seeds = np.exp((cosines - (query_local_means[:, None] + local_means) / 2) / temperature)
    seeds *= (cosines >= np.sort(cosines)[:, [-15]]) * np.where(cosines >= ranked[:, 14], 1, 0.2)
    scores = seeds @ sum(np.linalg.matrix_power(step, n) for n in range(16))
    return scores / scores.max(axis=1, keepdims=True)


def compute_patch_scores(query, candidates):
    """The margins of mutual matches over each patch's match in the middle candidate, weighted by their support."""
    query, *candidates = (features[:8000].reshape(160, 50) for features in (query, *candidates))
    cosines, partners = np.zeros((len(candidates), 160)), [{} for _ in candidates]
    for number, candidate in enumerate(candidates):
        signs = [np.unpackbits(patches[:, :48], axis=1) for patches in (query, candidate)]
        differing = (signs[0][:, None] != signs[1]).sum(axis=2)
        for patch, row in enumerate(differing):
            cosines[number, patch] = max(0, np.cos(np.pi * row.min() / 384))
            if row.min() == differing[:, row.argmin()].min() and query[patch, 49]:
                partners[number][patch] = row.argmin()
    margins = cosines - [sorted(column, reverse=True)[min(11, len(candidates) // 2)] for column in cosines.T]
    scores = np.zeros(len(candidates))
    for number, candidate in enumerate(candidates):
        matches = [
            (margins[number, patch], query[patch, 48:] / 255, candidate[partner, 48:] / 255 - query[patch, 48:] / 255)
            for patch, partner in partners[number].items()
            if margins[number, patch] > 1e-9
        ]
        for margin, source, shift in matches:
            for _, other_source, other_shift in matches:
                distance = math.dist(source, other_source)
                scores[number] += margin * (
                    0.02 < distance < 0.21 and math.dist(shift, other_shift) < 0.04 + 0.2 * distance
                )
    return scores


def compute_keypoint_scores(query, images, groups, transform):
    """LNBNN votes among 6 groups, made one-to-one, and weighted by their support. Returns a score for each image."""
    indexed = [(row, slot) for row, image in enumerate(images) for slot in range(len(image.positions))]
    descriptors, votes = np.vstack([transform(image) for image in images]), []
    for source, descriptor in enumerate(normalize_rows(transform(query))):
        distances, seen_groups, nearer = np.linalg.norm(normalize_rows(descriptors) - descriptor, axis=1), set(), []
        for neighbour in np.argsort(distances):
            seen_groups.add(groups[indexed[neighbour][0]])
            if len(seen_groups) == 7:
                break
            nearer.append(neighbour)
        votes += [(distances[neighbour] - distances[each], source, *indexed[each]) for each in nearer]
    votes.sort(reverse=True)
    for fields in (slice(1, 3), slice(2, 4)):
        votes = sorted({vote[fields]: vote for vote in reversed(votes)}.values(), reverse=True)
    scores = np.zeros(len(images))
    for row, image in enumerate(images):
        matches = [
            (margin, query.positions[source] * query.extent, image.positions[slot] * image.extent, log_scale)
            for margin, source, voted_row, slot in votes
            if voted_row == row
            for log_scale in [image.log_sizes[slot] - query.log_sizes[source]]
        ]
        for margin, source, target, log_scale in matches:
            for _, other_source, other_target, other_log_scale in matches:
                distance, error = (
                    math.dist(source, other_source),
                    math.dist(target - source, other_target - other_source),
                )
                if 0.02 < distance < 0.35 and error < 0.02 + 0.27 * distance and abs(log_scale - other_log_scale) < 0.4:
                    scores[row] += margin
    return scores


def augment_image(canvas, height, width, uniform_samples, settings):
    """One pixel at a time: shear, rotate, map into the crop window, interpolate, and change the colours."""
    _, area, aspect, left, top, flip, angle, shear, *colour_samples = uniform_samples
    side = math.sqrt(settings.min_area + area * (1 - settings.min_area))
    aspect = settings.stretch ** (aspect - 0.5)
    window_width, window_height = min(1, side * aspect), min(1, side / aspect)
    left, top = left * (1 - window_width), top * (1 - window_height)
    angle, shear = math.radians((2 * angle - 1) * settings.rotation_degrees), (2 * shear - 1) * settings.shear
    brightness, contrast, saturation = (1 + (2 * sample - 1) * settings.colour for sample in colour_samples)
    canvas_height, canvas_width, _ = canvas.shape
    result = np.zeros((height, width, 3))
    for row, column in np.ndindex(height, width):
        y, x = row + 0.5 - height / 2, column + 0.5 - width / 2
        x = (-x if settings.flip and flip < 0.5 else x) + shear * y
        x, y = x * math.cos(angle) - y * math.sin(angle), x * math.sin(angle) + y * math.cos(angle)
        x = (left + (x / width + 0.5) * window_width) * canvas_width - 0.5
        y = (top + (y / height + 0.5) * window_height) * canvas_height - 0.5
        pixel = np.zeros(3)
        for source_y in (math.floor(y), math.floor(y) + 1):
            for source_x in (math.floor(x), math.floor(x) + 1):
                source = canvas[min(max(source_y, 0), canvas_height - 1), min(max(source_x, 0), canvas_width - 1)]
                pixel += (1 - abs(y - source_y)) * (1 - abs(x - source_x)) * source
        grey = 0.299 * pixel[0] + 0.587 * pixel[1] + 0.114 * pixel[2]
        pixel = grey + saturation * (pixel - grey)
        result[row, column] = brightness * (127.5 + contrast * (pixel - 127.5))
    return result.clip(0, 255)
