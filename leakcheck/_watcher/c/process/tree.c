/* A treap of intervals, ordered by start and then by node address. Equal and overlapping ones may coexist. */
#include "process/process.h"

static uint64_t priority(const struct node *node) { return hash_word(0, (word)node); }

static bool precedes(const struct node *one, const struct node *other) {
    return one->start != other->start ? one->start < other->start : (word)one < (word)other;
}

static struct node *with_children(struct node *node, struct node *left, struct node *right) {
    word reach = node->end;
    if (left && left->reach > reach) reach = left->reach;
    if (right && right->reach > reach) reach = right->reach;
    STORE(node->left, left);
    STORE(node->right, right);
    STORE(node->reach, reach);
    return node;
}

static struct node *inserted(struct node *root, struct node *node) {
    if (!root) return with_children(node, NULL, NULL);
    if (precedes(node, root)) {
        struct node *top = inserted(root->left, node);
        if (priority(top) <= priority(root)) return with_children(root, top, root->right);
        return with_children(top, top->left, with_children(root, top->right, root->right));
    }
    struct node *top = inserted(root->right, node);
    if (priority(top) <= priority(root)) return with_children(root, root->left, top);
    return with_children(top, with_children(root, root->left, top->left), top->right);
}

static struct node *joined(struct node *low, struct node *high) {
    if (!low || !high) return low ? low : high;
    if (priority(low) > priority(high)) return with_children(low, low->left, joined(low->right, high));
    return with_children(high, joined(low, high->left), high->right);
}

static struct node *without(struct node *root, struct node *node) {
    if (root == node) return joined(root->left, root->right);
    if (precedes(node, root)) return with_children(root, without(root->left, node), root->right);
    return with_children(root, root->left, without(root->right, node));
}

void tree_insert(struct node **root, struct node *node, word start, word end) {
    STORE(node->start, start);
    STORE(node->end, end);
    STORE(*root, inserted(*root, node));
}

void tree_remove(struct node **root, struct node *node) { STORE(*root, without(*root, node)); }

struct node *tree_find(struct node *root, word key) {
    while (root && root->start != key) root = key < root->start ? root->left : root->right;
    return root;
}

static bool search(struct node *node, word start, word end, visitor *stop_at, void *context, uint64_t version) {
    for (; node && LOAD(node->reach) > start; node = LOAD(node->right)) {
        if (LOAD(state->version) != version) return true; /* A tree that is changing may have a cycle. */
        if (search(LOAD(node->left), start, end, stop_at, context, version)) return true;
        if (LOAD(node->start) >= end) break;
        if (LOAD(node->end) > start && stop_at(node, context)) return true;
    }
    return false;
}

/* Visits what overlaps the range, in order. True if the visitor stopped it, or another thread took the lock. */
bool tree_search(struct node *root, word start, word end, visitor *stop_at, void *context) {
    return search(root, start, end, stop_at, context, LOAD(state->version));
}
